"""The one shape that every source is read into."""

from collections.abc import Sequence
from typing import NamedTuple

# The last few cannot be decoded. They count as images so that they are reported instead of passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".bmp", ".webp", ".avif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif", ".jxl", ".svg"),
)


class Problem(NamedTuple):
    reason: str  # one of a few phrases, for counting
    detail: str


class Location(NamedTuple):
    """An image's bytes: a whole file, or a span of an archive."""

    path: str
    start: int = 0
    length: int | None = None


class Row(NamedTuple):
    source: str
    line: int | None  # from 1; where a source has no lines, the position of the entry
    image: str = ""  # as the source names it
    captions: Sequence[str] | None = None  # None where the source has no captions at all
    location: Location | None = None
    problem: Problem | None = None


def is_image_name(name: str) -> bool:
    return name.strip().lower().endswith(IMAGE_SUFFIXES)


def is_url(name: str) -> bool:
    return name.strip().lower().startswith(("http://", "https://"))
