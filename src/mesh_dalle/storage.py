"""Files on this machine or behind a URL such as gs://.

URLs go through TensorFlow's `gfile`. Local paths do not, so commands that only touch those start without TensorFlow.
"""

import glob as local_glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, Any

from mesh_dalle.errors import UserError

LOCK_FILE = ".lock"


def _gfile() -> Any:
    from mesh_dalle.compat import tf

    return tf.io.gfile


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names]) if folder else "/".join(names)


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it, through whatever links."""
    path, folder = (absolute(x) if is_remote(x) else os.path.realpath(x) for x in (path, folder))
    return f"{path}/".startswith(f"{folder}/")


def exists(path: str) -> bool:
    return _gfile().exists(path) if is_remote(path) else os.path.exists(path)


def is_folder(path: str) -> bool:
    return _gfile().isdir(path) if is_remote(path) else os.path.isdir(path)


def size(path: str) -> int:
    return _gfile().stat(path).length if is_remote(path) else os.path.getsize(path)


def names(folder: str) -> list[str]:
    """What a folder holds, sorted; nothing if there is no such folder."""
    if not is_folder(folder):
        return []
    return sorted(name.rstrip("/") for name in (_gfile().listdir(folder) if is_remote(folder) else os.listdir(folder)))


def glob(pattern: str) -> list[str]:
    return sorted(_gfile().glob(pattern) if is_remote(pattern) else local_glob.glob(pattern, recursive=True))


def make_folder(path: str) -> None:
    if is_remote(path):
        _gfile().makedirs(path)
    else:
        os.makedirs(path, exist_ok=True)


def remove(path: str) -> None:
    """Deletes a file, or a folder with all that it holds."""
    if is_folder(path):
        (_gfile().rmtree if is_remote(path) else shutil.rmtree)(path)
    elif exists(path):
        (_gfile().remove if is_remote(path) else os.remove)(path)


def rename(source: str, target: str) -> None:
    """Moves a file over `target`. Never use it on a folder: gs:// moves those an object at a time."""
    if is_remote(source):
        _gfile().rename(source, target, overwrite=True)
    else:
        os.replace(source, target)


def locked(folder: str, if_held: str, *, wait: bool = False) -> AbstractContextManager[None]:
    """One writer at a time in a local folder. A bucket has no lock that ends with its holder."""
    from mesh_dalle import locks  # here, because it is slow to load and `--help` needs none

    return nullcontext() if is_remote(folder) else locks.locked(join(folder, LOCK_FILE), if_held, wait=wait)


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    return _gfile().GFile(path, mode) if is_remote(path) else open(path, mode)


@contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    """A file that appears at `path` whole or not at all."""
    partial = f"{path}.partial"
    try:
        with open_file(partial, "wb") as file:
            file.write(b"")  # gfile creates a file at its first write
            yield file
        rename(partial, path)
    finally:
        remove(partial)


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


def write_bytes(path: str, data: bytes) -> None:
    with writing(path) as file:
        file.write(data)


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path))
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy, or make it again.") from error


def write_json(path: str, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())
