"""A dataset's folder while it is built, and the one way in which any build resumes.

`unfinished/` holds the recipe and, under its digest, a note for each numbered part that is done. A build does the parts
that have no note, and then writes the manifest. Until its shards are due, the dataset that was there stays as it was.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mesh_dalle import storage
from mesh_dalle.datasets import manifest
from mesh_dalle.errors import Damaged, UserError
from mesh_dalle.storage import LOCK_FILE

SKIPPED_FILE, SHEET_FILE, SUSPECTS_FILE = "skipped.jsonl", "contact-sheet.png", "suspects.png"
UNFINISHED = "unfinished"
JOB_FILE = "mesh-dalle.json"  # marks a folder of `mesh-dalle train`, whose sheets and configs are no source
_RECIPE, _REFUSED = "recipe.json", "refused"
_SHARD = re.compile(r"(train|eval)-\d+\.tfrecords(\.partial)?")


def is_unfinished(folder: str) -> bool:
    """Whether a build began here and has not ended. Its shards must not be trained on."""
    begun = storage.exists(storage.join(folder, UNFINISHED, _RECIPE))
    return begun and not storage.exists(storage.join(folder, manifest.FILE_NAME))


def is_dataset(folder: str) -> bool:
    """Whether a build wrote this folder, finished or not."""
    try:
        found = manifest.read_manifest(folder)
    except Damaged:
        return any(storage.exists(storage.join(folder, name)) for name in (SKIPPED_FILE, "train-00000.tfrecords"))
    return found.kind == "images" if found else is_unfinished(folder)


@dataclass(frozen=True)
class Parts:
    """A part's note is written after its files, and so marks it as done."""

    out: str
    folder: str

    def pictures(self, name: str) -> str:
        return storage.join(self.folder, f"{name}.pictures")

    def whole(self, name: str, picture: bytes, length: int) -> bytes:
        if len(picture) != length:
            raise Damaged(f"{self.pictures(name)} is cut short. Delete {self.folder}, and run the command again.")
        return picture

    def note(self, name: str) -> Any:
        """None if there is none."""
        path = storage.join(self.folder, f"{name}.json")
        return storage.read_json(path) if storage.exists(path) else None

    def add_note(self, name: str, note: Any) -> None:
        storage.write_bytes(storage.join(self.folder, f"{name}.json"), json.dumps(note).encode())

    def done(self) -> set[str]:
        return {name.removesuffix(".json") for name in storage.names(self.folder) if name.endswith(".json")}

    def shard(self, file: str) -> manifest.Shard | None:
        """If it has been written, and not lost since."""
        note = self.note(file)
        is_there = note and storage.size_if_there(storage.join(self.out, file)) == note["bytes"]
        return manifest.Shard(**note) if is_there else None


class Workspace:
    def __init__(self, folder: str, *, overwrite: bool = False) -> None:
        self.folder, self.notes, self._overwrite = folder, storage.join(folder, UNFINISHED), overwrite
        if storage.exists(folder) and not storage.is_folder(folder):
            raise UserError(f"{folder} is a file. Give --out a new or empty folder.")
        self.found = self._manifest()
        held = [name for name in storage.names(folder) if not name.startswith(".") and name != "lost+found"]
        only_begun = held == [UNFINISHED] and {*storage.names(self.notes)} <= {LOCK_FILE, f"{_RECIPE}.partial"}
        if held and not only_begun and not is_dataset(folder):
            raise UserError(f"{folder} holds other files, such as {held[0]}. Give --out a new or empty folder.")

    def _manifest(self) -> manifest.Manifest | None:
        try:
            return manifest.read_manifest(self.folder)
        except Damaged:
            if self._overwrite:
                return None
            raise

    def begun(self) -> dict[str, Any]:
        """The recipe of an interrupted build, if it has left work that it would hurt to lose."""
        path = storage.join(self.notes, _RECIPE)
        if not storage.exists(path) or storage.exists(storage.join(self.notes, _REFUSED)):
            return {}
        return recipe if self._parts(recipe := storage.read_json(path)).done() else {}

    def _parts(self, recipe: dict[str, Any]) -> Parts:
        digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]
        return Parts(self.folder, storage.join(self.notes, digest))

    @contextmanager
    def claimed(self, recipe: dict[str, Any]) -> Iterator[Parts]:
        """Holds the folder for one build. Parts of the same recipe stay, and those of any other go."""
        storage.make_folder(self.folder)
        taken = f"Another build is writing to {self.folder}, or a trainer is reading it. Wait, or choose another --out."
        with storage.in_use(self.folder, taken, shared=False):
            storage.make_folder(self.notes)
            with storage.locked(self.notes, taken):  # which holds on a network file system too
                if self._manifest() != self.found:
                    raise UserError(f"Another build has just changed {self.folder}. Run the command again.")
                parts = self._parts(recipe)
                for name in {*storage.names(self.notes)} - {LOCK_FILE, _RECIPE, parts.folder.rpartition("/")[2]}:
                    storage.remove(storage.join(self.notes, name))
                storage.write_bytes(storage.join(self.notes, _RECIPE), json.dumps(recipe).encode())
                storage.make_folder(parts.folder)
                yield parts
                self._remove_shards(but=self._manifest())
            storage.remove(self.notes)

    def mark_refused(self) -> None:
        """A build that failed on its rows gives way to the next, since the user is expected to mend them."""
        storage.write_bytes(storage.join(self.notes, _REFUSED), b"")

    def clear(self) -> None:
        """Removes the dataset that a build replaces, the manifest first."""
        was_finished = not is_unfinished(self.folder)
        for name in (manifest.FILE_NAME, "tokenizer.json", SHEET_FILE, SUSPECTS_FILE):
            storage.remove(storage.join(self.folder, name))
        if was_finished:
            self._remove_shards(but=None)

    def _remove_shards(self, but: manifest.Manifest | None) -> None:
        kept = {shard.file for shard in but.all_shards} if but else set()
        for name in {*filter(_SHARD.fullmatch, storage.names(self.folder))} - kept:
            storage.remove(storage.join(self.folder, name))
