"""The one folder whose files are served. It is this process's own, and is swept."""

import os
import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from mesh_dalle.runtime import exits
from mesh_dalle.serving import limits


@cache
def folder() -> Path:
    """Gradio serves all of its folder, which would otherwise be one that every app on the machine shares."""
    own = os.environ["GRADIO_TEMP_DIR"] = os.path.realpath(tempfile.mkdtemp(prefix="mesh-dalle-serve-"))
    exits.remove_with(folder, own)
    return Path(own)


def is_own(path: object) -> bool:
    return (
        isinstance(path, str) and path.startswith("/") and "\0" not in path and folder() in Path(path).resolve().parents
    )


def save(name: str, content: bytes, place: str = "") -> Path:
    """In a folder whose name cannot be guessed, unless `place` names one."""
    (file := folder() / (place or secrets.token_hex(16)) / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file


def sweep() -> None:
    found = []
    for entry in folder().iterdir():
        with suppress(FileNotFoundError):
            states = [x.stat() for x in (entry, *entry.glob("*"))]
            found.append((max(x.st_mtime for x in states), sum(x.st_size for x in states), entry))
    total = 0
    for changed, size, entry in sorted(found, reverse=True):
        if (total := total + size) > limits.FILE_BYTES or time.time() - changed > limits.FILE_SECONDS:
            with suppress(FileNotFoundError):
                (shutil.rmtree if entry.is_dir() else os.remove)(entry)
