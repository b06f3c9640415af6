"""A dataset's folder while it is built: whose it is, and how far the build has come.

`unfinished/` holds the recipe and a note for each part that is done. It goes once the manifest is written.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from typing import Any

from pydantic import BaseModel

from mesh_dalle import storage
from mesh_dalle.console import say
from mesh_dalle.datasets import manifest
from mesh_dalle.errors import UserError
from mesh_dalle.storage import LOCK_FILE

SKIPPED_FILE = "skipped.jsonl"
SHEET_FILE = "contact-sheet.png"

_UNFINISHED = "unfinished"
_RECIPE, _REFUSED = "recipe.json", "refused"
_OUR_FILES = re.compile(
    r"((train|eval)-\d+\.tfrecords|tokenizer\.json|skipped\.jsonl|contact-sheet\.png|manifest\.json)(\.partial)?"
)


class Part(BaseModel):
    """A run of the shuffled images, which makes at most one training shard."""

    images: int = 0
    train: manifest.Shard | None = None
    failures: list[tuple[int, str, str]] = []  # the image's position, the reason and the detail


def is_unfinished(folder: str) -> bool:
    """Whether a build began here and has not ended. Its shards must not be trained on."""
    begun = storage.exists(storage.join(folder, _UNFINISHED, _RECIPE))
    return begun and not storage.exists(storage.join(folder, manifest.FILE_NAME))


def is_dataset(folder: str) -> bool:
    """Whether a build wrote this folder, finished or not."""
    finished = all(storage.exists(storage.join(folder, name)) for name in (manifest.FILE_NAME, SKIPPED_FILE))
    return finished or is_unfinished(folder)


class Workspace:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.notes = storage.join(folder, _UNFINISHED)
        if storage.exists(folder) and not storage.is_folder(folder):
            raise UserError(f"{folder} is a file. Give --out a new or empty folder.")
        held = [name for name in storage.names(folder) if not name.startswith(".") and name != "lost+found"]
        only_begun = held == [_UNFINISHED] and {*storage.names(self.notes)} <= {LOCK_FILE, f"{_RECIPE}.partial"}
        if held and not only_begun and not self._recipe():
            raise UserError(f"{folder} holds other files, such as {held[0]}. Give --out a new or empty folder.")

    def _note(self, name: str) -> str:
        return storage.join(self.notes, name)

    def _recipe(self) -> dict[str, Any]:
        if finished := manifest.read_manifest(self.folder):
            return finished.build.get("recipe", {})
        return storage.read_json(self._note(_RECIPE)) if storage.exists(self._note(_RECIPE)) else {}

    def has_work(self) -> bool:
        """Whether the folder holds something that it would hurt to lose."""
        interrupted = storage.exists(self._note("00000.json")) and not storage.exists(self._note(_REFUSED))
        return interrupted or storage.exists(storage.join(self.folder, manifest.FILE_NAME))

    def check(self, recipe: dict[str, Any]) -> None:
        """Refuses to build over work whose recipe differs in any of these keys."""
        earlier = self._recipe() if self.has_work() else recipe
        for key in (key for key in recipe if recipe[key] != earlier.get(key)):
            how = "from other sources, or they have changed since"
            if key != "content":
                how = f"with --{key.replace('_', '-')} {earlier.get(key)}"
            state = "an unfinished dataset, begun" if is_unfinished(self.folder) else "a dataset built"
            raise UserError(f"{self.folder} holds {state} {how}. Choose another --out, or pass --overwrite.")

    def finished(self, recipe: dict[str, Any]) -> manifest.Manifest | None:
        """The manifest, if this very dataset is here and none of its files is missing or cut short."""
        found = manifest.read_manifest(self.folder)
        if found is None or self._recipe() != recipe:
            return None
        held = set(storage.names(self.folder))
        whole = SKIPPED_FILE in held and (found.tokenizer is None or "tokenizer.json" in held)
        return found if whole and all(self._intact(s) for shards in found.shards.values() for s in shards) else None

    def _intact(self, shard: manifest.Shard) -> bool:
        path = storage.join(self.folder, shard.file)
        return storage.exists(path) and storage.size(path) == shard.bytes

    @contextmanager
    def claimed(self, recipe: dict[str, Any]) -> Iterator[None]:
        """Holds the folder for one build. Parts of the same recipe stay, and any other build's files go."""
        storage.make_folder(self.notes)
        taken = f"Another build is writing to {self.folder}. Wait for it, or choose another --out."
        with storage.locked(self.notes, taken):
            if not is_unfinished(self.folder) or self._recipe() != recipe:
                if self.has_work():
                    say(f"Replacing the dataset in {self.folder}.")
                # In this order, a kill at any point leaves a folder that is ours and claims nothing false.
                for name in storage.names(self.notes):
                    if name not in (LOCK_FILE, _RECIPE):
                        storage.remove(self._note(name))
                storage.write_json(self._note(_RECIPE), {"content": None})
                storage.remove(storage.join(self.folder, manifest.FILE_NAME))
                for name in filter(_OUR_FILES.fullmatch, storage.names(self.folder)):
                    storage.remove(storage.join(self.folder, name))
                storage.write_json(self._note(_RECIPE), recipe)
            storage.remove(self._note(_REFUSED))
            yield

    def parts(self) -> Iterator[Part]:
        """The parts that are done, up to the first whose shard has been lost since."""
        paths = takewhile(storage.exists, (self._note(f"{number:05d}.json") for number in count()))
        parts = (Part(**storage.read_json(path)) for path in paths)
        return takewhile(lambda part: part.train is None or self._intact(part.train), parts)

    def add_part(self, number: int, part: Part) -> None:
        storage.write_bytes(self._note(f"{number:05d}.json"), json.dumps(part.model_dump()).encode())

    def mark_refused(self) -> None:
        """A build that failed on its rows gives way to the next, since the user is expected to mend them."""
        storage.write_bytes(self._note(_REFUSED), b"")

    def tidy(self) -> None:
        storage.remove(self.notes)
