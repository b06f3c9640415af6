"""A split's pictures and captions as NumPy sees them, for a quick look without TensorFlow."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from mesh_dalle.datasets.records import decode_example, read_records
from mesh_dalle.datasets.splits import SplitFiles


class Example(NamedTuple):
    caption: tuple[int, ...]  # its first
    file: bytes

    def pixels(self, size: int) -> np.ndarray:
        """uint8 [size, size, 3]."""
        return resized(np.asarray(Image.open(io.BytesIO(self.file)).convert("RGB")), size)


def resized(image: np.ndarray, size: int) -> np.ndarray:
    """In colour."""
    image = np.ascontiguousarray(image.repeat(3 // image.shape[2], 2))
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)


def examples_of(split: SplitFiles) -> Iterator[Example]:
    """The builder has shuffled them, so the first are a fair sample."""
    for file in split.files:
        for record in read_records(file.path):
            features: dict[str, Any] = decode_example(record)
            yield Example(tuple(features.get("caption", ())), features["image"][0])
