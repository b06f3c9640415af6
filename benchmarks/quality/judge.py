"""A small classifier that scores samples. It runs in the peer's environment, for PyTorch."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.quality import fashion
from benchmarks.timing import serve

_EPOCHS, _BATCH = 4, 128


def _network() -> nn.Sequential:
    stages = [
        layer
        for before, after in ((1, 16), (16, 32), (32, 64))
        for layer in (nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU())
    ]
    layers = [*stages, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def _inputs(images: np.ndarray) -> torch.Tensor:
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


def _trained(file: Path) -> nn.Sequential:
    torch.manual_seed(0)
    network = _network()
    if not file.exists():
        images, labels = fashion.load("train")
        batches = [rows for _ in range(_EPOCHS) for rows in torch.randperm(len(images)).split(_BATCH)]
        optimizer = torch.optim.AdamW(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, len(batches))
        for rows in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(_inputs(images[rows])), torch.tensor(labels[rows])).backward()
            optimizer.step()
            schedule.step()
        torch.save(network.state_dict(), file)
    network.load_state_dict(torch.load(file))
    return network.eval()


@torch.no_grad()
def _look(network: nn.Sequential, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    features = torch.cat([network[:-1](part) for part in _inputs(images).split(500)])
    return features.double().numpy(), network[-1](features).argmax(1).numpy()


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    roots = np.sqrt(np.linalg.eigvals(cov_a @ cov_b).real.clip(0))
    return float(((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(cov_a + cov_b) - 2 * roots.sum())


def _to_nearest(images: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The root mean square difference, out of 255, from each image to the most similar of the others."""
    rows, columns = (_inputs(x).flatten(1) for x in (images, others))
    return torch.cat([torch.cdist(part, columns).amin(1) for part in rows.split(500)]).numpy() * 255 / fashion.SIZE


def score(judge_file: str, samples_file: str) -> dict:
    """The file has as many images of each class, in order."""
    network, samples = _trained(Path(judge_file)), np.load(samples_file)
    (test, test_labels), (train, _) = fashion.load("t10k"), fashion.load("train")
    (real, test_guesses), (features, guesses) = _look(network, test), _look(network, samples)
    nearest = _to_nearest(samples, train)
    return {
        "judge_accuracy": float((test_guesses == test_labels).mean()),
        "accuracy": float((guesses == fashion.prompt_labels(len(samples))).mean()),
        "frechet": frechet_distance(features, real),
        "nearest_median": float(np.median(nearest)),
        "nearest_least": float(nearest.min()),
    }


if __name__ == "__main__":
    serve(score)
