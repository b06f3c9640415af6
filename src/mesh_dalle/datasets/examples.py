"""A split's pictures and captions as NumPy sees them, for a quick look without TensorFlow."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mesh_dalle.datasets.records import decode_example, read_records
from mesh_dalle.datasets.splits import SplitFiles


class Example(NamedTuple):
    caption: tuple[int, ...]  # its first
    file: bytes

    def pixels(self) -> np.ndarray:
        """With 3 channels or 4."""
        return np.asarray(Image.open(io.BytesIO(self.file)))


def examples_of(split: SplitFiles) -> Iterator[Example]:
    """The builder has shuffled them, so the first are a fair sample."""
    for file in split.files:
        for record in read_records(file.path):
            features: dict[str, Any] = decode_example(record)
            yield Example(tuple(features.get("caption", ())), features["image"][0])
