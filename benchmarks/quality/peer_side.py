"""Trains and samples DALLE-pytorch, with its own defaults for the architecture."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks import peer
from benchmarks.quality import fashion
from benchmarks.timing import serve

_BATCH = 32
# "a photo of a" and the class, as word ids. 0 is padding.
_TEXTS = torch.tensor([[1, 2, 3, 1, 4 + label, 0] for label in range(len(fashion.NAMES))])


def _pixels(images: np.ndarray) -> torch.Tensor:
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


def _images(decoded: torch.Tensor) -> np.ndarray:
    return ((decoded * 0.5 + 0.5).clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy()  # it normalises


def _vae() -> torch.nn.Module:
    sizes = {"num_layers": 2, "num_resnet_blocks": 1, "hidden_dim": 64, "codebook_dim": 64, "channels": 1}
    return peer.library().DiscreteVAE(fashion.SIZE, fashion.CODES, **sizes)


def _dalle(vae: torch.nn.Module) -> torch.nn.Module:
    sizes = {"dim": 96, "depth": 3, "heads": 3, "dim_head": 32}
    return peer.library().DALLE(vae=vae, num_text_tokens=16, text_seq_len=_TEXTS.shape[1], **sizes)


def _train(model: torch.nn.Module, loss_of: Callable, rate: float, budget: str, started: float) -> int:
    """For a budget such as 300s or 500steps, with this product's warm-up and cosine decay."""
    optimizer, step = peer.adam(model), 0
    while True:
        spent = (
            step / int(budget[:-5]) if budget.endswith("steps") else (time.monotonic() - started) / float(budget[:-1])
        )
        if spent >= 1:
            return step
        optimizer.param_groups[0]["lr"] = rate * min(1, 20 * spent) * (0.51 + 0.49 * math.cos(math.pi * spent))
        peer.update(model, optimizer, loss_of(np.random.randint(60_000, size=_BATCH), spent))
        step += 1


@torch.no_grad()
def _tokens(vae: torch.nn.Module, images: np.ndarray) -> torch.Tensor:
    return torch.cat([vae.get_codebook_indices(part) for part in _pixels(images).split(250)])


def train_vae(folder: str, rate: str, budget: str, last_temperature: str) -> dict:
    started, vae, (images, _), (test, _) = time.monotonic(), _vae(), fashion.load("train"), fashion.load("t10k")

    def loss_of(rows: np.ndarray, spent: float) -> torch.Tensor:
        return vae(_pixels(images[rows]), return_loss=True, temp=float(last_temperature) ** spent)

    steps = _train(vae, loss_of, float(rate), budget, started)
    seconds, tokens = time.monotonic() - started, _tokens(vae, test)
    torch.save(vae.state_dict(), Path(folder, "vae.pt"))
    with torch.no_grad():
        decoded = np.concatenate([_images(vae.decode(part)) for part in tokens.split(250)])
    return {
        "seconds": seconds,
        "steps": steps,
        "psnr_db": fashion.psnr(decoded, test),
        "codes_used": len(tokens.unique()),
    }


def train_dalle(folder: str, rate: str, budget: str) -> dict:
    """On tokens that are encoded once, as this product's are."""
    started, vae, (images, labels), (test, test_labels) = (
        time.monotonic(),
        _vae(),
        *map(fashion.load, ("train", "t10k")),
    )
    vae.load_state_dict(torch.load(Path(folder, "vae.pt")))
    dalle, tokens = _dalle(vae), _tokens(vae, images)

    def loss_of(rows: np.ndarray, spent: float) -> torch.Tensor:
        return dalle(_TEXTS[labels[rows]], tokens[rows], return_loss=True, null_cond_prob=0.1)

    steps = _train(dalle, loss_of, float(rate), budget, started)
    seconds = time.monotonic() - started
    torch.save(dalle.state_dict(), Path(folder, "dalle.pt"))
    with torch.no_grad():
        loss = dalle.eval()(_TEXTS[test_labels[:1000]], _tokens(vae, test[:1000]), return_loss=True)
    return {"seconds": seconds, "steps": steps, "loss": loss.item()}


def sample(folder: str, count: str, guidance: str, file: str) -> dict:
    """Without its cache: with it, the pass that should have no caption reads the caption's keys and values."""
    dalle, labels = _dalle(_vae()), fashion.prompt_labels(int(count))
    dalle.load_state_dict(torch.load(Path(folder, "dalle.pt")))
    # That pass also zeroes the caption in place, which would erase it for every later token.
    dalle.register_forward_pre_hook(lambda _, inputs: (inputs[0].clone(), *inputs[1:]))
    parts = [_images(dalle.generate_images(text, cond_scale=float(guidance))) for text in _TEXTS[labels].split(50)]
    np.savez(file, images=np.concatenate(parts), labels=labels)
    return {}


if __name__ == "__main__":
    torch.manual_seed(0)
    np.random.seed(0)
    serve(train_vae, train_dalle, sample)
