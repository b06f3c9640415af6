"""Trains and samples DALLE-pytorch on a task that `Contest.write_task` has left in a folder, in its own environment."""

import json
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks import peer
from benchmarks.timing import serve

_BATCH, _LAST_TEMPERATURE = 32, 0.5


def _words(caption: str) -> list[str]:
    return re.findall(r"\w+|\S", caption)


class Task:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.keys, arrays = json.loads((self.folder / "task.json").read_text()), np.load(self.folder / "task.npz")
        self.images, self.captions, self.held_out = arrays["images"], arrays["captions"], arrays["held_out"]
        captions = [_words(caption) for caption in set(self.captions)]
        self.ids = {word: n for n, word in enumerate(sorted({word for words in captions for word in words}), 1)}
        self.length = 1 + max(map(len, captions))

    def texts(self, captions: Sequence[str]) -> torch.Tensor:
        """An id for each word or mark. 0 is padding."""
        rows = ([self.ids[word] for word in _words(caption)] for caption in captions)
        return torch.tensor([row + [0] * (self.length - len(row)) for row in rows])

    def vae(self) -> torch.nn.Module:
        _, size, _, channels = self.images.shape
        return peer.library().DiscreteVAE(size, channels=channels, **self.keys["vae"])

    def dalle(self, vae: torch.nn.Module) -> torch.nn.Module:
        text = {"num_text_tokens": len(self.ids) + 1, "text_seq_len": self.length}
        return peer.library().DALLE(vae=vae, **text, **self.keys["dalle"])

    def train(self, model: torch.nn.Module, loss_of: Callable, rate: float, started: float, seconds: float) -> dict:
        """With this product's warm-up and cosine decay."""
        optimizer, step = peer.adam(model), 0
        while (spent := (time.monotonic() - started) / seconds) < 1:
            optimizer.param_groups[0]["lr"] = rate * min(1, 20 * spent) * (0.51 + 0.49 * math.cos(math.pi * spent))
            peer.update(model, optimizer, loss_of(np.random.randint(len(self.images), size=_BATCH), spent))
            step += 1
        return {"seconds": time.monotonic() - started, "steps": step}


def _pixels(images: np.ndarray) -> torch.Tensor:
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


def _images(decoded: torch.Tensor) -> np.ndarray:
    return ((decoded * 0.5 + 0.5).clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy()  # it normalises


@torch.no_grad()
def _tokens(vae: torch.nn.Module, images: np.ndarray) -> torch.Tensor:
    return torch.cat([vae.get_codebook_indices(part) for part in _pixels(images).split(250)])


def train_vae(folder: str, rate: str, seconds: str) -> dict:
    """It leaves the held-out images' reconstructions in `peer-reconstructions.npy`."""
    started, task = time.monotonic(), Task(folder)
    vae = task.vae()

    def loss_of(rows: np.ndarray, spent: float) -> torch.Tensor:
        return vae(_pixels(task.images[rows]), return_loss=True, temp=_LAST_TEMPERATURE**spent)

    figures, tokens = task.train(vae, loss_of, float(rate), started, float(seconds)), _tokens(vae, task.held_out)
    torch.save(vae.state_dict(), task.folder / "vae.pt")
    with torch.no_grad():
        decoded = np.concatenate([_images(vae.decode(part)) for part in tokens.split(250)])
    np.save(task.folder / "peer-reconstructions.npy", decoded)
    return figures | {"codes_used": len(tokens.unique())}


def train_dalle(folder: str, rate: str, seconds: str) -> dict:
    """On tokens that are encoded once, as this product's are."""
    started, task = time.monotonic(), Task(folder)
    vae = task.vae()
    vae.load_state_dict(torch.load(task.folder / "vae.pt"))
    dalle, texts, tokens = task.dalle(vae), task.texts(task.captions), _tokens(vae, task.images)

    def loss_of(rows: np.ndarray, spent: float) -> torch.Tensor:
        return dalle(texts[rows], tokens[rows], return_loss=True, null_cond_prob=0.1)

    figures = task.train(dalle, loss_of, float(rate), started, float(seconds))
    torch.save(dalle.state_dict(), task.folder / "dalle.pt")
    return figures


def sample(folder: str, guidance: str) -> dict:
    """From `prompts.json` to `peer-samples.npy`.

    Without its cache: with it, the pass that should have no caption reads the caption's keys and values.
    """
    task = Task(folder)
    dalle, texts = task.dalle(task.vae()), task.texts(json.loads((task.folder / "prompts.json").read_text()))
    dalle.load_state_dict(torch.load(task.folder / "dalle.pt"))
    # That pass also zeroes the caption in place, which would erase it for every later token.
    dalle.register_forward_pre_hook(lambda _, inputs: (inputs[0].clone(), *inputs[1:]))
    parts = [_images(dalle.generate_images(text, cond_scale=float(guidance))) for text in texts.split(50)]
    np.save(task.folder / "peer-samples.npy", np.concatenate(parts))
    return {}


if __name__ == "__main__":
    torch.manual_seed(0)
    np.random.seed(0)
    serve(train_vae, train_dalle, sample)
