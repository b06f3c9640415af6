"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), from Debian's dataset-fashion-mnist package."""

import gzip
import json
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path("/usr/share/datasets/fashion-mnist")
SIZE = 32
NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
CAPTIONS = [f"a photo of a {name}" for name in NAMES]


def load(split: str) -> tuple[np.ndarray, np.ndarray]:
    """uint8 [N, 32, 32, 1] and labels, of "train" or "t10k". The pictures have 28 pixels, and get a black border."""

    def read(kind: str, header_bytes: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FOLDER / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8)[
            header_bytes:
        ]

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1)
    return np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)]), read("labels-idx1", 8).astype(np.int64)


def write_files(folder: Path) -> Path:
    """The training pictures. Returns their list of captions."""
    folder.mkdir(exist_ok=True)
    with (listing := folder / "captions.jsonl").open("w") as file:
        for number, (image, label) in enumerate(zip(*load("train"), strict=True)):
            Image.fromarray(image[..., 0]).save(folder / f"{number}.png")
            print(json.dumps({"image_path": f"{number}.png", "caption": CAPTIONS[label]}), file=file)
    return listing


def prompt_labels(count: int) -> np.ndarray:
    return np.repeat(np.arange(len(NAMES)), count // len(NAMES))
