"""A source's own splits, as its columns, folders and file names give them."""

import os
import re

_HELD_OUT = {
    **dict.fromkeys(("train", "training", "restval", "trainval"), False),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing"), True),
}
KNOWN = ", ".join(_HELD_OUT)


def is_held_out(split: str) -> bool | None:
    """None for a name that is not known. A year after it, as in val2017, does not matter."""
    return _HELD_OUT.get(split.strip().lower().rstrip("0123456789"))


def of_folder(folder: str, root: str) -> str | None:
    """The outermost split among the folders below `root`, or else `root`'s own name."""
    names = [*folder.removeprefix(root).split("/"), os.path.basename(os.path.abspath(root))]
    return next((name for name in names if is_held_out(name) is not None), None)


def of_file(path: str, root: str) -> str | None:
    """As in train-00000-of-00004.parquet and captions_val2017.json, or else by its folder."""
    folder, name = os.path.split(path)
    words = [word for word in re.split(r"[\W_]+", name) if is_held_out(word) is not None]
    return words[-1] if words else of_folder(folder, root or folder)
