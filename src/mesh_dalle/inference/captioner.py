"""A vision-language model that writes short captions. It runs in PyTorch, and needs the `caption` extra."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from mesh_dalle.errors import UserError
from mesh_dalle.runtime import stack

SIDE = 512
_QUESTION = "What is this? Answer with a few words."
_OPENING = "A picture of"  # of its answer, so that it goes on with the subject
_MOST_TOKENS, _MOST_WORDS = 24, 12
_FRAME = r"(?:image|picture|photo|photograph)"
_BOILERPLATE = re.compile(
    rf"^(?:(?:in (?:this|the) {_FRAME},? )?(?:(?:we|i|you) can see|there (?:is|are))|"
    rf"(?:this|the) {_FRAME} (?:shows|depicts|features|displays|contains|is of|is)|"
    rf"(?:this|it) is|an? {_FRAME} of)\b[:,]? *",
    re.IGNORECASE,
)
_LOOSE_END = re.compile(r"(?:[ ,;:]+(?:an?|the|of|with|and|in|on|at|to|is|are|that|which|its|from|by|for)\b)*[ ,;:]*$")


def plain(answer: str) -> str:
    """Its first sentence, without the opening words that say nothing, and cut short between words."""
    text = re.split(r"(?<!\b[A-Z])[.!?](?:\s|$)|\n", answer.strip())[0]
    while (shorter := _BOILERPLATE.sub("", text)) != text:
        text = shorter
    return _LOOSE_END.sub("", " ".join(text.split()[:_MOST_WORDS]))


class Captioner:
    def __init__(self, name: str) -> None:
        stack.require_extra("caption", "torch", "Captioning")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.batch_size = 16 if self.device == "cuda" else 2
        self._dtype = torch.float32
        if self.device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
            self._dtype = torch.bfloat16
        where, safe = os.path.expanduser(name), {"trust_remote_code": False}
        content = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
        try:
            self._processor: Any = transformers.AutoProcessor.from_pretrained(where, padding_side="left", **safe)
            asked = self._processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
            model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
                where, use_safetensors=True, dtype=self._dtype, output_loading_info=True, **safe
            )
            if loading["missing_keys"]:  # the library would make them up
                raise ValueError(f"it lacks the weight {min(loading['missing_keys'])}")
        except Exception as error:  # the hub, its HTTP client and each model have their own
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"Cannot caption with {name!r} ({reason}). Give the folder or the Hugging Face name of a "
                "vision-language model with a chat template and safetensors weights. A name needs the network once."
            ) from error
        self._model, self._prompt = (
            model.to(self.device).eval(),
            asked + ("" if asked[-1].isspace() else " ") + _OPENING,
        )
        if hasattr(self._processor.image_processor, "do_image_splitting"):  # tiles cost 17 times as much
            self._processor.image_processor.do_image_splitting = False

    def captions(self, pictures: Sequence[np.ndarray]) -> list[str]:
        images, texts = [[Image.fromarray(x)] for x in pictures], [self._prompt] * len(pictures)
        inputs = self._processor(images=images, text=texts, padding=True, return_tensors="pt").to(
            self.device, self._dtype
        )
        ends = {"stop_strings": ["."], "tokenizer": self._processor.tokenizer, "max_new_tokens": _MOST_TOKENS}
        written = self._model.generate(**inputs, do_sample=False, **ends)[:, inputs["input_ids"].shape[1] :]
        return list(map(plain, self._processor.batch_decode(written, skip_special_tokens=True)))
