"""A folder for an export: it must be free, and a failed attempt leaves it so. Checked without TensorFlow."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

from mesh_dalle import storage
from mesh_dalle.errors import UserError
from mesh_dalle.runs import hub
from mesh_dalle.runs.history import VAE_FOLDER
from mesh_dalle.runs.info import checkpoint_folder, read_info

_UNFINISHED = "unfinished-export"  # lets the same command write over what a failed one left


def check_free(folder: str) -> None:
    held = storage.names(storage.absolute(folder))
    if held and _UNFINISHED not in held:
        raise UserError(f"{folder} is not empty. Choose a new folder, or delete that one.")


def check_outside(source: str, *targets: str | None) -> None:
    """An export is what people publish, so nothing that reads one writes into it."""
    if source.startswith(hub.PREFIX):
        return
    folder = re.sub(r"/model\.ckpt-\d+$", "", storage.absolute(source))
    folders = [folder, folder.removesuffix(f"/{VAE_FOLDER}")]  # a transformer's export holds its VAE's
    for target, export in itertools.product(filter(None, targets), folders):
        if (
            storage.is_within(storage.absolute(target), export)
            and (info := read_info(export))
            and info.kind == "export"
        ):
            raise UserError(f"{target} is in the export {export}, which must stay as it is. Write to another place.")


@contextmanager
def writing(folder: str) -> Iterator[str]:

    storage.make_folder(out := checkpoint_folder(folder))
    storage.write_bytes(storage.join(out, _UNFINISHED), b"")
    yield out
    storage.remove(storage.join(out, _UNFINISHED))
