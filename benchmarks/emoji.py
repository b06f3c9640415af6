"""The demo's emoji, and whether a model draws the one that was asked for."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import mesh_dalle
from benchmarks.pixels import nearest, psnr
from mesh_dalle.config import bundle
from mesh_dalle.datasets.build.images import load_image

_ROWS = [json.loads(line) for line in bundle.EMOJI_CAPTIONS.read_bytes().splitlines()]
CAPTIONS = [row["caption"] for row in _ROWS]
# The demo's networks with the default quantizer, loss, positions, optimizer and schedule.
_DEFAULTS = {"optimizer": "adam", "lr_decay": "cosine", "lr_final_fraction": 0.02}
PLAIN_VAE = _DEFAULTS | {"quantizer": "gumbel", "num_tokens": 512, "reconstruction_loss": "mse", "lr": 0.003}
PLAIN_DALLE = _DEFAULTS | {"positions": "learned", "lr": 0.005}


@functools.cache
def images() -> np.ndarray:
    return np.stack([load_image(str(bundle.EMOJI_CAPTIONS.parent / row["image_path"]), 32) for row in _ROWS])


def load(run: Path, engine: str | None = None) -> mesh_dalle.Model:
    return mesh_dalle.load(run, engine=engine, predict_batch_size=152)


def drawn_right(
    model: mesh_dalle.Model, prompts: Sequence[str], meant: Sequence[str] = CAPTIONS, **sampling: object
) -> float:
    """The share of samples that are nearer to the image of the caption that was meant than to any other."""
    indices = nearest(model.generate(prompts, **sampling), images())
    return float(np.mean([CAPTIONS[index] == caption for index, caption in zip(indices, meant, strict=True)]))


def median_psnr(model: mesh_dalle.Model, **sampling: object) -> float:
    """Of each caption's sample, against its picture in the dataset."""
    return float(np.median(list(map(psnr, model.generate(CAPTIONS, **sampling), images()))))
