"""Draws a picture with the model in this folder: python sample.py --prompt "a red fox" --out fox.png

It needs only what requirements.txt lists. With JAX installed for a GPU or a TPU, it runs there.
"""

import argparse
import hashlib
import itertools
import json
import re
import sys
import unicodedata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from PIL import Image
from tokenizers import Tokenizer


def run(folder: Path, program: str, **inputs: Any) -> dict[str, np.ndarray]:
    """One of the folder's .jax programs, on one example. A number stands for an input that is filled with it."""
    exported = jax.export.deserialize(bytearray((folder / f"{program}.jax").read_bytes()))
    (shapes, needed), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    batch = {name: np.broadcast_to(np.asarray(inputs[name], x.dtype), x.shape) for name, x in shapes.items()}
    weights: dict[str, jax.Array] = {}
    for file in json.loads((folder / "weights.json").read_text())["sha256"]:
        weights |= jax.device_put(safetensors.numpy.load_file(folder / file))
    outputs, _ = exported.call(batch, {name: weights[name] for name in needed})
    return {name: np.asarray(x[0]) for name, x in outputs.items()}


def token_ids(folder: Path, prompt: str) -> tuple[list[int], int]:
    """The prompt as the training captions were read, and the id that pads it."""
    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    if hasattr(tokenizer.model, "dropout"):
        tokenizer.model.dropout = None
    visible = re.sub("[\u200b\ufeff\ud800-\udfff]|\x1b\\[[0-9;]*m", "", prompt)
    text = " ".join(unicodedata.normalize("NFC", re.sub("[\x00-\x1f\x7f-\x9f]", " ", visible)).split())
    encoding, padding = tokenizer.encode(text, add_special_tokens=False), max(tokenizer.get_vocab().values()) + 1
    # The tokenizer spells no rare word of the captions. It lists their ids by a digest.
    hidden, ids = json.loads((folder / "tokenizer.json").read_bytes())["model"].get("hidden_words", {}), []
    for _, group in itertools.groupby(zip(encoding.word_ids, encoding.ids, strict=True), lambda pair: pair[0]):
        own = [token for _, token in group]
        word = "".join(map(tokenizer.id_to_token, own)).encode()
        ids += hidden.get(hashlib.blake2b(word, digest_size=8, person=b"mesh-dalle").hexdigest(), own)
    length = json.loads((folder / "config.json").read_bytes())["text_seq_len"]
    if len(ids) > length:
        print(f"warning: the prompt's {len(ids)} tokens were cut to the model's {length}.", file=sys.stderr)
    return (ids + [padding] * length)[:length], padding


def draw(folder: Path, prompt: str, seed: int = 0, guidance: float = 1.0) -> np.ndarray:
    """uint8 [height, width, channels]: the first picture that `mesh-dalle sample` draws with these settings."""
    text, padding = token_ids(folder, prompt)
    noise = np.frombuffer(hashlib.blake2b(f"{seed} {text} 0".encode(), digest_size=4).digest(), "<i4")
    controls = {"guidance": guidance, "plausibility": 0.1 * (guidance > 1), "temperature": 1, "top_k": 0, "top_p": 1}
    program = "sample" if guidance == 1 else "sample_in_two_passes"
    tokens = run(folder, program, text=text, contrast=padding, given=-1, noise=noise, **controls)["tokens"]
    rows = int(str(json.loads((folder / "config.json").read_bytes())["image_grid"]).split("x")[-1])
    return run(folder / "vae", "decode", tokens=tokens.reshape(rows, -1))["image"].astype(np.uint8)


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    parser.add_argument("--guidance", type=float, default=1.0, metavar="G", help="above 1 follows the prompt closer")
    parser.add_argument("--out", type=Path, default="sample.png", metavar="FILE", help="default: %(default)s")
    args = parser.parse_args()
    if not (folder / "sample.jax").exists():
        parser.error("this folder has no sample.jax. If it holds a VAE, README.md says how to use it.")
    if not 0 <= args.guidance < float("inf"):
        parser.error("--guidance must be 0 or more.")
    if Image.registered_extensions().get(args.out.suffix.lower()) not in Image.SAVE or args.out.is_dir():
        parser.error("--out must name a picture's file, such as fox.png.")
    is_transparent = json.loads((folder / "config.json").read_bytes())["n_channels"] == 4
    if is_transparent and args.out.suffix.lower() not in (".png", ".webp"):
        parser.error("this model's pictures are transparent, so --out must end in .png or .webp.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    picture = draw(folder, args.prompt, args.seed, args.guidance)
    Image.fromarray(picture[..., 0] if picture.shape[-1] == 1 else picture).save(args.out)
    print(f"Wrote {args.out}.")


if __name__ == "__main__":
    main(Path(__file__).parent)
