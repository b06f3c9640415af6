"""One process at a time. The system frees a lock when its process dies, however it dies."""

from collections.abc import Iterator
from contextlib import contextmanager

import filelock

from mesh_dalle.console import say
from mesh_dalle.errors import UserError


@contextmanager
def locked(path: str, if_held: str, *, wait: bool = False) -> Iterator[None]:
    """Holds a local file. While another process does, `if_held` is the error or, with `wait`, a message."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not wait:
            raise UserError(if_held) from None
        say(if_held)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
