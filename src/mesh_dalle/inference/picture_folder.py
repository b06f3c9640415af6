"""A folder of samples that is written as they are drawn, so that what is finished is there and listed."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import IO

import numpy as np

from mesh_dalle import storage
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.datasets.sheets import MAX_SHEET_PICTURES, contact_sheet, png_bytes

LIST_FILE, GRID_FILE = "samples.jsonl", "grid.png"


def stem_of(prompt: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", prompt.lower()))[:48] or "sample"


class PictureFolder:
    """Numbers the pictures on from those of earlier calls, and adds to their list."""

    def __init__(self, folder: str, prompts: list[str], sampling: Sampling) -> None:
        self.folder, self._prompts, self._sampling = folder, prompts, sampling
        storage.make_folder(folder)
        storage.write_bytes(probe := storage.join(folder, ".writable"), b"")  # before anything is paid for
        storage.remove(probe)
        numbers = (re.match(r"(\d{5,})-.*\.png$", name) for name in storage.names(folder))
        self._first = max((int(match[1]) + 1 for match in numbers if match), default=0)
        self._on_the_sheet: list[np.ndarray] = []
        self._list: IO[bytes] | None = None
        self.count = 0

    def _caption(self, index: int) -> str:
        return self._prompts[index // self._sampling.n]

    def add(self, images: Iterable[np.ndarray], scores: Iterable[float]) -> None:
        self._list = self._list or storage.open_file(storage.join(self.folder, LIST_FILE), "ab")
        for image, score in zip(images, scores, strict=True):
            prompt = self._caption(self.count)
            name = f"{self._first + self.count:05}-{stem_of(prompt)}.png"
            storage.write_bytes(storage.join(self.folder, name), png_bytes(image))
            line = {"file": name, "prompt": prompt, **asdict(self._sampling)}
            self._list.write(
                json.dumps(line | {"score": float(score)} if self._sampling.is_ranked else line).encode() + b"\n"
            )
            if not storage.is_slow(self.folder):  # a bucket takes one write a second to an object
                self._list.flush()
            self.count += 1
            if self.count <= MAX_SHEET_PICTURES:
                self._on_the_sheet.append(image)
        self._list.flush()

    def close(self) -> None:
        if self._list:
            self._list.close()
        if self._on_the_sheet:
            n, captions = self._sampling.n, [self._caption(index) for index in range(len(self._on_the_sheet))]
            sheet = contact_sheet(self._on_the_sheet, captions, n if len(self._prompts) > 1 and 1 < n <= 16 else None)
            storage.write_bytes(storage.join(self.folder, GRID_FILE), png_bytes(sheet))
