"""Trains the modern peer for a given time, and samples it. It runs in the peer's environment.

The libraries give the quantizer and the transformer's blocks. The VAE around the quantizer is like this product's.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from vector_quantize_pytorch import FSQ

from benchmarks.modern_peer import Transformer, stepper, tune_process
from benchmarks.pixels import psnr
from benchmarks.quality import fashion, recipes
from benchmarks.timing import serve

_BATCH, _CAPTION_DROPOUT = 32, 0.1
_WORDS = ["", *sorted({word for caption in fashion.CAPTIONS for word in caption.split()})]
_TEXTS = torch.tensor([[_WORDS.index(word) for word in caption.split()] for caption in fashion.CAPTIONS])


class _Block(nn.Module):
    """On [batch, height, width, channels]. Its kernel is kept as a matrix, because PyTorch's Muon takes no other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernel, self.out = nn.Linear(9 * width, width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kernel = self.kernel.weight.view(x.shape[3], 3, 3, -1).permute(0, 3, 1, 2)
        branch = functional.conv2d(x.relu().permute(0, 3, 1, 2), kernel, self.kernel.bias, padding=1)
        return x + self.out(branch.permute(0, 2, 3, 1).relu())


class Vae(nn.Module):
    """A cell has `codebooks` tokens, each of FSQ's `levels`."""

    def __init__(self, stack: int, width: int, blocks: int, levels: list[int], codebooks: int, **_: object) -> None:
        super().__init__()
        self.stack, self.grid, self.codebooks = stack, fashion.SIZE // stack, codebooks
        self.blocks = nn.ModuleList(nn.Sequential(*(_Block(width) for _ in range(n))) for n in (blocks - 1, blocks))
        self.entry, self.norm, self.exit = nn.Linear(stack**2, width), nn.RMSNorm(width), nn.Linear(width, stack**2)
        self.fsq = FSQ(levels, dim=width, num_codebooks=codebooks, keep_num_codebooks_dim=True)

    def _quantized(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = functional.pixel_unshuffle(images.permute(0, 3, 1, 2) / 127.5 - 1, self.stack).permute(0, 2, 3, 1)
        return self.fsq(self.norm(self.blocks[0](self.entry(x))).flatten(1, 2))

    def _pixels(self, vectors: torch.Tensor) -> torch.Tensor:
        x = self.exit(self.blocks[1](vectors.unflatten(1, (self.grid, self.grid))).relu())
        return (functional.pixel_shuffle(x.permute(0, 3, 1, 2), self.stack).permute(0, 2, 3, 1) + 1) * 127.5

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        error = self._pixels(self._quantized(images)[0]) - images
        clipped_anyway = (images == 0) & (error < 0) | (images == 255) & (error > 0)
        return ((error.masked_fill(clipped_anyway, 0) / 255).square() + 1e-4).sqrt().mean()

    @torch.no_grad()
    def encode(self, images: np.ndarray) -> torch.Tensor:
        return torch.cat([self._quantized(part)[1].flatten(1).long() for part in torch.tensor(images).split(250)])

    @torch.no_grad()
    def decode(self, tokens: torch.Tensor) -> np.ndarray:
        vectors = self.fsq.indices_to_codes(tokens.unflatten(1, (-1, self.codebooks)))
        return torch.cat([self._pixels(part) for part in vectors.split(250)]).clamp(0, 255).round().byte().numpy()


class _Run:
    def __init__(self, folder: str) -> None:
        self.started, self.folder = time.monotonic(), Path(folder)
        self.keys = json.loads((self.folder / "settings.json").read_text())
        torch.manual_seed(self.keys["seed"])
        self.vae = Vae(**self.keys["vae"])
        codes, length = self.vae.fsq.codebook_size, _TEXTS.shape[1] + self.vae.grid**2 * self.vae.codebooks
        self.dalle = Transformer(len(_WORDS), codes, length, **self.keys["dalle"]["sizes"])

    def load(self, *kinds: str) -> "_Run":
        for kind in kinds:
            getattr(self, kind).load_state_dict(torch.load(self.folder / f"{kind}.pt"))
        return self

    def train(self, kind: str, examples: Callable[[torch.Tensor], tuple], count: int, seconds: float) -> dict:
        """With a warm-up and a cooldown like this product's, by the clock."""
        model, keys, steps = getattr(self, kind), self.keys[kind], 0
        step = stepper(model, model.blocks.parameters(), keys["weight_decay"])
        first = time.monotonic()
        while (spent := (time.monotonic() - first) / (self.started + seconds - first)) < 1:
            rate = keys["lr"] * min(20 * spent, 1, 0.02 + 4.9 * (1 - spent))
            step(model(*examples(torch.randint(count, (_BATCH,)))), rate)
            steps += 1
        torch.save(model.state_dict(), self.folder / f"{kind}.pt")
        return {"seconds": time.monotonic() - self.started, "steps": steps}


def _train_vae(folder: str, seconds: str) -> dict:
    run, images, test = _Run(folder), torch.tensor(fashion.load("train")[0]), fashion.load("t10k")[0]
    figures = run.train("vae", lambda rows: (images[rows],), len(images), float(seconds))
    return figures | {"psnr_db": psnr(run.vae.decode(run.vae.encode(test)), test)}


def _train_dalle(folder: str, seconds: str) -> dict:
    """On tokens that are encoded once, as this product's are."""
    run, (images, labels) = _Run(folder).load("vae"), fashion.load("train")
    texts, tokens = _TEXTS[labels], run.vae.encode(images)

    def examples(rows: torch.Tensor) -> tuple:
        return texts[rows] * (torch.rand(len(rows), 1) >= _CAPTION_DROPOUT), tokens[rows]

    return run.train("dalle", examples, len(images), float(seconds))


def train(folder: str, kind: str, seconds: str) -> dict:
    return (_train_vae if kind == "vae" else _train_dalle)(folder, seconds)


def sample(folder: str, count: str, guidance: str, file: str) -> dict:
    run, texts = _Run(folder).load("vae", "dalle"), _TEXTS[fashion.prompt_labels(int(count))]
    torch.manual_seed(int(count))  # so that the trial set is not among the judged
    tokens = [run.dalle.eval().draw(part, float(guidance), recipes.TEMPERATURE) for part in texts.split(100)]
    np.save(file, run.vae.decode(torch.cat(tokens)))
    return {}


if __name__ == "__main__":
    tune_process()
    serve(train, sample)
