"""Pretrained models that look at pictures. They run in PyTorch, outside any step, and need the `quality` extra."""

import hashlib
import io
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from mesh_dalle import storage
from mesh_dalle.config.quality import FEATURE_JUDGE, PROMPT_JUDGE
from mesh_dalle.datasets.pixels import in_colour
from mesh_dalle.engines.interface import Progress
from mesh_dalle.errors import UserError
from mesh_dalle.runtime import stack
from mesh_dalle.runtime.console import warn

_BATCH = 16
_LIBRARIES = ("torch", "sentencepiece")  # the extra's
_FREE_GPU_BYTES = 3 * 2**30  # Estimator leaves less, and JAX a quarter of the GPU


def check_installed() -> None:
    if not all(map(find_spec, _LIBRARIES)):
        install = stack.pip_install(*_LIBRARIES, "transformers>=5")
        raise UserError(f"The judges need the extra `quality`. Install it with: {install}")


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=1, keepdims=True)


class FeatureJudge:
    """Any image model of the transformers library, by its name on the Hugging Face Hub or its folder."""

    _EXAMPLE = FEATURE_JUDGE

    def __init__(self, name: str, gpus: Sequence[int] = ()) -> None:
        check_installed()
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.name = name
        options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
        model, loading = self._load(transformers.AutoModel, **options)
        if missing := sorted(loading["missing_keys"]):  # the library would make them up
            raise self._refusal(f"it lacks the weights {', '.join(missing[:3])}")
        self._processor = self._load(transformers.AutoImageProcessor)
        has_room = gpus and torch.cuda.is_available() and torch.cuda.mem_get_info(gpus[0])[0] > _FREE_GPU_BYTES
        self.device = f"cuda:{gpus[0]}" if has_room else "cpu"
        self._model = model.to(self.device).eval().requires_grad_(False)

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"Cannot judge with {self.name!r} ({reason}). Give the folder or the Hugging Face name of a model with "
            f"safetensors weights, such as {self._EXAMPLE}. A name needs the network once."
        )

    def _load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(os.path.expanduser(self.name), trust_remote_code=False, **options)
        except Exception as error:  # the hub, its HTTP client and each model have their own
            raise self._refusal(str(error).strip().partition("\n")[0]) from error

    def _run(self, method: Callable[..., Any], inputs: Any) -> np.ndarray:
        pooled = getattr(method(**inputs.to(self.device)), "pooler_output", None)
        if pooled is None:
            raise self._refusal("it gives no single vector for an image")
        return pooled.flatten(1).cpu().numpy()

    def features(self, images: np.ndarray) -> np.ndarray:
        """[N, features] of uint8 [N, height, width, channels]. What is transparent is seen on white."""
        method, parts = getattr(self._model, "get_image_features", self._model), []
        for start in range(0, len(images), _BATCH):
            pictures = [Image.fromarray(in_colour(x)) for x in images[start : start + _BATCH]]
            parts.append(self._run(method, self._processor(pictures, return_tensors="pt")))
        return np.concatenate(parts)

    @cached_property
    def _fingerprint(self) -> bytes:
        digest = hashlib.sha256(self._processor.to_json_string().encode())
        for weight in self._model.state_dict().values():
            digest.update(weight.cpu().contiguous().numpy())
        return digest.digest()

    def cached_features(self, images: np.ndarray) -> np.ndarray:
        """For images that will be asked about again. They are found by their pixels and the judge's weights."""
        digest = hashlib.sha256(self._fingerprint + str(images.shape).encode())
        digest.update(np.ascontiguousarray(images).data)
        folder = storage.cache_folder("features")
        path = storage.join(folder, f"{digest.hexdigest()[:32]}.npz")
        try:
            with np.load(path) as stored:
                features = stored["features"]
        except (OSError, ValueError, EOFError, KeyError, BadZipFile):  # missing or damaged
            np.savez(content := io.BytesIO(), features=(features := self.features(images)))
            try:
                storage.make_folder(folder)
                storage.write_bytes(path, content.getvalue())
            except OSError as error:
                warn(f"cannot keep the real images' features for next time: {error}")
        return features


class PromptJudge(FeatureJudge):
    """An image-text model, such as SigLIP or CLIP."""

    _EXAMPLE = PROMPT_JUDGE

    def __init__(self, name: str, gpus: Sequence[int] = ()) -> None:
        super().__init__(name, gpus)
        import transformers

        if not hasattr(self._model, "get_text_features"):
            raise self._refusal("it reads no text")
        self._tokenizer = self._load(transformers.AutoTokenizer)

    def features(self, images: np.ndarray) -> np.ndarray:
        return _unit(super().features(images))

    def text_features(self, texts: Sequence[str], advance: Progress = lambda _: None) -> np.ndarray:
        # SigLIP reads its last position, so it needs the padding that it was trained with.
        length, parts = self._model.config.text_config.max_position_embeddings, []
        for start in range(0, len(texts), _BATCH):
            batch = list(texts[start : start + _BATCH])
            inputs = self._tokenizer(
                batch, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            )
            parts.append(self._run(self._model.get_text_features, inputs))
            advance(len(batch))
        return _unit(np.concatenate(parts))

    def match(self, images: np.ndarray, prompts: Sequence[str]) -> np.ndarray:
        """The cosine similarity of each image and its prompt."""
        distinct = list(dict.fromkeys(prompts))
        return (self.features(images) * self.text_features(distinct)[list(map(distinct.index, prompts))]).sum(1)
