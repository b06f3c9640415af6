"""Twemoji's people in five skin tones (CC BY 4.0), with Unicode's names. Some gestures have one tone held out."""

import functools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import commands, drawings
from benchmarks.pixels import nearest
from mesh_dalle.datasets.build.images import load_image

SIZE = 32
# Every other gesture loses one tone. Settings are tuned on one half of the gestures, and reported on the other.
SPLITS = {"tuning": 0, "reported": 1}
_TONES = {f"{point:x}" for point in range(0x1F3FB, 0x1F400)}


class Emoji(NamedTuple):
    caption: str
    file: Path
    gesture: int
    tone: int


@functools.cache
def everyone() -> list[Emoji]:
    gestures = defaultdict(list)
    for caption, file in drawings.twemoji("People & Body"):
        points = file.stem.split("-")
        if sum(point in _TONES for point in points) == 1:
            gestures[tuple(point for point in points if point not in _TONES)].append((caption, file))
    complete = (tones for tones in gestures.values() if len(tones) == len(_TONES))
    return [Emoji(*each, gesture, tone) for gesture, tones in enumerate(complete) for tone, each in enumerate(tones)]


def seen_and_unseen(split: str) -> tuple[list[Emoji], list[Emoji]]:
    unseen = [x for x in everyone() if x.gesture % 2 == SPLITS[split] and x.tone == x.gesture // 2 % len(_TONES)]
    return [x for x in everyone() if x not in unseen], unseen


@functools.cache
def _image(emoji: Emoji) -> np.ndarray:
    return np.asarray(load_image(str(emoji.file), SIZE))


def images(emoji: list[Emoji]) -> np.ndarray:
    return np.stack([_image(x) for x in emoji])


def build_dataset(emoji: list[Emoji], out: Path) -> None:
    listing = drawings.write_list({x.file: x.caption for x in emoji}, out.with_suffix(".jsonl"))
    commands.run("build-dataset", listing, "--out", out, "--image-size", SIZE, "--eval-fraction", 0, "--overwrite")


def shares_right(samples: np.ndarray, meant: list[Emoji]) -> dict[str, float]:
    """By the real image that is nearest to each sample, among all gestures in all tones. An emoji's are together."""
    meant = [x for x in meant for _ in range(len(samples) // len(meant))]
    found = [everyone()[index] for index in nearest(samples, images(everyone()))]
    same = np.equal([(x.gesture, x.tone) for x in found], [(x.gesture, x.tone) for x in meant])
    return {"right": same.all(1).mean(), "gesture": same[:, 0].mean(), "tone": same[:, 1].mean()}
