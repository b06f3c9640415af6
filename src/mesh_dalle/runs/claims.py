"""One trainer for a run in a bucket, which has no lock that ends with its holder: the later one takes over."""

import uuid

from mesh_dalle import storage
from mesh_dalle.errors import Failure


class TakenOver(Failure):
    pass


class Claim:
    """A local run has a real lock, so there this does nothing."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, storage.join(folder, storage.LOCK_FILE)
        self._mark = uuid.uuid4().hex.encode()

    def make(self) -> None:
        if storage.is_remote(self._folder):
            storage.write_bytes(self._path, self._mark)

    def check(self) -> None:
        """Call it before writing or deleting anything in the run."""
        if storage.is_remote(self._folder) and storage.read_bytes(self._path) != self._mark:
            raise TakenOver(f"Another trainer has started in {self._folder} and carries the run on, so this one stops.")
