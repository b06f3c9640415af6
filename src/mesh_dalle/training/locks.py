"""One writer at a time in a local folder. The system frees the lock when its process dies, however it dies."""

from collections.abc import Iterator
from contextlib import contextmanager

import filelock

from mesh_dalle import storage
from mesh_dalle.console import say
from mesh_dalle.errors import UserError

LOCK_FILE = ".lock"


@contextmanager
def locked(folder: str, *, wait: bool = False) -> Iterator[None]:
    if storage.is_remote(folder):  # a bucket has no lock that ends with its holder
        yield
        return
    lock = filelock.FileLock(storage.join(folder, LOCK_FILE))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not wait:
            raise UserError(f"Another trainer is running in {folder}. Stop it, or choose another model_path.") from None
        say(f"Waiting for another process that is writing {folder}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
