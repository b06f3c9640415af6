"""Which of a table's columns, or an object's keys, hold the image and the captions."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mesh_dalle.datasets.build.settings import SourceOptions

# Best first, and spelt as `_plain` leaves them. A URL column is found only so that it can be explained.
_IMAGE_NAMES = (
    *("imagepath", "filename", "filepath", "imagefilename", "imagefile", "imagename", "image", "imgpath", "img"),
    *("path", "file", "imageurl", "url"),
)
_CAPTION_NAMES = (
    *("caption", "captions", "text", "prompt", "comment", "description", "sentence", "alttext", "title"),
    *("sentences", "raw"),
)


class Columns(NamedTuple):
    image: int
    captions: tuple[int, ...]
    split: int | None = None


class NoColumn(Exception):
    """The message says which is missing, and the option that names it."""


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _find(names: Sequence[str], role: str, chosen: str | None, usual: Sequence[str]) -> int:
    plain = [_plain(name) for name in names]
    for wanted in usual if chosen is None else [_plain(chosen)]:
        if wanted in plain:
            return plain.index(wanted)
    missing = f"{role} column" if chosen is None else f"column {chosen!r}"
    raise NoColumn(f"no {missing} among {', '.join(repr(name[:40]) for name in names[:20])}: pass --{role}-column")


def image_column(names: Sequence[str], options: SourceOptions) -> int:
    return _find(names, "image", options.image_column, _IMAGE_NAMES)


def caption_column(names: Sequence[str], chosen: str | None) -> int:
    return _find(names, "caption", chosen, _CAPTION_NAMES)


def split_column(names: Sequence[str]) -> int | None:
    return next((number for number, name in enumerate(names) if _plain(name) == "split"), None)


def namesakes(names: Sequence[str], column: int) -> list[int]:
    return [number for number, name in enumerate(names) if _plain(name) == _plain(names[column])]


def caption_columns(names: Sequence[str], options: SourceOptions) -> tuple[int, ...]:
    """A name that several columns share stands for them all."""
    chosen: Sequence[str | None] = options.caption_columns or [None]
    found = [] if options.no_captions else [caption_column(names, name) for name in chosen]
    return tuple(number for column in found for number in namesakes(names, column))


@lru_cache(maxsize=64)
def find_columns(names: tuple[str, ...], options: SourceOptions) -> Columns:
    """Case, spaces, hyphens and underscores do not matter."""
    return Columns(image_column(names, options), caption_columns(names, options), split_column(names))
