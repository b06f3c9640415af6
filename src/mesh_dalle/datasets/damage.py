"""Names the shard behind a bad record, which TensorFlow's error does not, and notices data that has been replaced."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from mesh_dalle import storage
from mesh_dalle.datasets.manifest import read_manifest
from mesh_dalle.datasets.records import read_records
from mesh_dalle.datasets.splits import SplitFiles
from mesh_dalle.errors import BadRecord, Damaged


class DamagedShard(Damaged):
    def __init__(self, path: str, message: str) -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def named(suspects: Callable[[], Iterable[str]]) -> Iterator[None]:
    """Turns a `BadRecord` into a `DamagedShard`. Each suspect is read to its end, so put the likeliest first."""
    try:
        yield
    except BadRecord:
        for path in dict.fromkeys(suspects()):
            try:
                for _ in read_records(path):
                    pass
            except Damaged as damage:
                raise DamagedShard(path, str(damage)) from None
        raise


def has_changed(split: SplitFiles) -> bool:
    """By the manifests' checksums or, where there is none, by the shards' sizes. Loose image files are not watched."""
    if split.kind != "records":
        return False
    if not split.manifest:
        return any(not storage.exists(file.path) or storage.size(file.path) != file.bytes for file in split.files)
    listed: dict[str, str] = {}
    for folder in {posixpath.dirname(file.path) for file in split.files}:
        try:
            manifest = read_manifest(folder)
        except Damaged:
            return True
        for shards in manifest.shards.values() if manifest else ():
            listed |= {storage.join(folder, shard.file): shard.sha256 for shard in shards}
    return any(listed.get(file.path) != file.sha256 for file in split.files)
