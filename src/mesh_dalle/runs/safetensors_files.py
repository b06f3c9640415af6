"""The weights of a portable export: safetensors files, and `weights.json`, which lists them with their checksums."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError

from mesh_dalle import storage
from mesh_dalle.errors import Damaged
from mesh_dalle.runs import checkpoints
from mesh_dalle.runs.checkpoints import Checkpoint

LIST_FILE = "weights.json"
FILE_BYTES = 2**28  # unless one tensor is larger. The library holds a file's tensors in memory.
_REMEDY = "Copy or download it again; a git clone needs Git LFS for it."


class _Listing(BaseModel):
    step: int
    sha256: dict[str, str]  # by file name


def _in_groups(weights: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    group: dict[str, np.ndarray] = {}
    size = 0
    for name, weight in weights:
        if group and size + weight.nbytes > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name], size = np.asarray(weight, order="C"), size + weight.nbytes
    yield group


def write(folder: str, step: int, weights: Iterable[tuple[str, np.ndarray]]) -> None:
    listing = _Listing(step=step, sha256={})
    for number, group in enumerate(_in_groups(weights), 1):
        name, content = f"model-{number:05d}.safetensors", safetensors.numpy.save(group)
        storage.write_bytes(storage.join(folder, name), content)
        listing.sha256[name] = hashlib.sha256(content).hexdigest()
    storage.write_json(storage.join(folder, LIST_FILE), listing.model_dump())


def are_in(folder: str) -> bool:
    return storage.exists(storage.join(folder, LIST_FILE))


def _tensors(folder: str, listing: _Listing) -> Iterator[tuple[str, np.ndarray]]:
    present = storage.names(folder)
    for name, checksum in listing.sha256.items():
        path = storage.join(folder, name)
        if name not in present:
            raise Damaged(f"{path} is missing. {_REMEDY}")
        content = storage.read_bytes(path)
        if hashlib.sha256(content).hexdigest() != checksum:
            raise Damaged(f"{path} is not the file that was exported: its SHA-256 differs. {_REMEDY}")
        yield from sorted(safetensors.numpy.load(content).items())


def as_checkpoint(folder: str) -> Checkpoint:
    """A temporary one, since that is what the engines read."""
    path = storage.join(folder, LIST_FILE)
    try:
        listing = _Listing.model_validate(storage.read_json(path))
    except ValidationError as error:
        raise Damaged(f"{path} is damaged ({error.errors()[0]['msg']}). Copy it again.") from error
    return checkpoints.temporary(listing.step, _tensors(folder, listing))
