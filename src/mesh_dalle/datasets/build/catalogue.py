"""Every picture once, with the rows that gave it, in shuffled order. A temporary SQLite file keeps memory flat."""

import hashlib
import pickle
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from mesh_dalle.datasets.build import sides, skips
from mesh_dalle.datasets.build.checks import Listed
from mesh_dalle.datasets.build.identity import MUCH_CROPPED, Identity
from mesh_dalle.datasets.build.near_copies import Thumbnails
from mesh_dalle.datasets.build.settings import Settings
from mesh_dalle.datasets.build.shards import Planned
from mesh_dalle.datasets.build.sources.rows import DUPLICATE, OTHER_SIDE
from mesh_dalle.datasets.tokenizer import Tokenizer

_CHARACTERS_SHOWN, _BLANK_NAMED = 40, 1000
_COUNTS = ("rows", "rows_merged", "images_without_caption", "captions_cut", "captions_with_control_characters")


class Catalogue:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._db = sqlite3.connect("", check_same_thread=False)  # the tokenizer's trainer reads from its own thread
        self._db.execute("CREATE TABLE found (key, number, marks, identity, place, rows)")
        self._db.execute("CREATE TABLE skipped (number INTEGER PRIMARY KEY, line)")
        self._db.execute("CREATE TABLE planned (side, pickled)")
        self.counts, self.skipped = Counter(dict.fromkeys(_COUNTS, 0)), Counter[str]()
        self.unknown_characters = ""
        self.blank_images: list[str] = []  # the first, as their sources name them
        self.all_marks = 0
        self.has_captions = False
        self.more_captions: dict[str, dict[int, list[str]]] = defaultdict(dict)  # by stored shard and record

    def close(self) -> None:
        self._db.close()

    def _insert(self, found: Iterable[tuple[int, int, bytes, tuple, list]]) -> None:
        """The key's first half shuffles, and its second half draws the split."""
        seed = b"%d:" % self._settings.seed
        values = (
            (hashlib.sha256(seed + known[:16]).digest()[:24], number, marks, known, *map(pickle.dumps, rest))
            for number, marks, known, *rest in found
        )
        self._db.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?, ?)", values)

    def add_stored(self, file: str, is_held_out: bool, known: Iterable[tuple[bytes, list[list[int]]]]) -> None:
        """The identity and the captions' ids of each record in a shard of the dataset that is appended to."""
        marks = sides.STORED_EVAL if is_held_out else sides.STORED_TRAIN
        self._insert((-1, marks, identity, (file, at, ids), []) for at, (identity, ids) in enumerate(known))

    def add_part(self, part: str, note: dict[str, list]) -> None:
        found = []
        for identity, is_blank, start, length, rows in note["pictures"]:
            marks = 0
            for row in map(Listed._make, rows):
                marks |= row.marks
                self.has_captions |= bool(row.captions)
            self.all_marks |= marks
            self.counts["rows"] += len(rows)
            found.append((rows[0][0], marks, bytes.fromhex(identity), (part, start, length, is_blank), rows))
        self._insert(found)
        for reason, detail, rows in note["skipped"]:
            self.counts["rows"] += len(rows)
            self._skip(map(Listed._make, rows), reason, detail)

    def _skip(self, rows: Iterable[Listed], reason: str, detail: str) -> None:
        for row in rows:
            self.skipped[reason] += 1
            self._db.execute("INSERT INTO skipped VALUES (?, ?)", (row.number, skips.line(row.origin, reason, detail)))

    def skipped_lines(self) -> Iterator[bytes]:
        return (line for (line,) in self._db.execute("SELECT line FROM skipped ORDER BY number"))

    def _pictures(self, columns: str) -> Iterator[list[Any]]:
        """For each picture, its records in the dataset and then the files that have it, each with its key first."""
        found = self._db.execute(f"SELECT key, {columns} FROM found ORDER BY key, number, rowid")
        return (list(group) for _, group in groupby(found, itemgetter(0)))

    def _sides(self, fraction: float, follows_names: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each picture's side, its marks, and whether it has a near copy."""
        own_marks, drawn = bytearray(), bytearray()
        with closing(Thumbnails()) as thumbnails:
            for files in self._pictures("marks, identity"):
                own_marks.append(0)
                for _, marks, _ in files:
                    own_marks[-1] |= marks | (sides.HELD_OUT if follows_names and marks & sides.NAMED_EVAL else 0)
                drawn.append(int.from_bytes(files[0][0][16:], "big") < fraction * 2**64)
                thumbnails.add(Identity.unpacked(files[0][2]).thumbnail)
            groups, marks = thumbnails.groups(), np.frombuffer(own_marks, np.uint8)
            decided = sides.decide(marks, np.frombuffer(drawn, bool), groups, thumbnails)
        return decided, marks, (np.bincount(groups) > 1)[groups]

    def plan(self, fraction: float, follows_names: bool, tokenizer: Tokenizer | None) -> None:
        """Settles what becomes of every row. `tokenizer` is that of the dataset that is appended to."""
        decided = zip(*map(bytes, self._sides(fraction, follows_names)), strict=True)
        for (side, marks, has_near_copy), files in zip(decided, self._pictures("identity, place, rows"), strict=True):
            rows = sorted(Listed._make(row) for *_, pickled in files for row in pickle.loads(pickled))
            if side == sides.LEFT_OUT:
                where = "training" if marks & sides.HELD_OUT else "eval"
                self._skip(rows, OTHER_SIDE, f"this picture, or a near copy of it, is in the {where} split")
            elif marks & sides.STORED:
                self._add_captions(pickle.loads(files[0][2]), rows, tokenizer)
            else:
                _, packed, place, _ = max(files, key=lambda file: Identity.unpacked(file[1]).short_side)
                self._add_picture(side, Identity.unpacked(packed), pickle.loads(place), rows)
                self.counts["near_copies"] += has_near_copy
                self.counts["moved_to_eval" if side == sides.EVAL else "merged_train"] += marks & sides.MERGED_TRAIN > 0
                if not follows_names:
                    self.counts["eval_rows_pooled"] += sum(row.marks & sides.NAMED_EVAL > 0 for row in rows)

    def _add_picture(self, side: int, known: Identity, place: tuple[str, int, int, bool], rows: list[Listed]) -> None:
        captions = list(dict.fromkeys(caption for row in rows for caption in row.captions))
        planned = pickle.dumps((*place[:3], known.packed().hex(), captions))
        self._db.execute("INSERT INTO planned VALUES (?, ?)", (side, planned))
        self.counts["rows_merged"] += len(rows) - 1
        self.counts["enlarged"] += known.is_enlarged(self._settings.size, self._settings.fit)
        self.counts["much_cropped"] += known.share_cropped(self._settings.size, self._settings.fit) > MUCH_CROPPED
        self.counts["images_without_caption"] += not captions
        self.counts["blank"] += (is_blank := place[3])
        if is_blank and len(self.blank_images) < _BLANK_NAMED:
            self.blank_images += [skips.described(*row.origin) for row in rows[:_BLANK_NAMED]]
        self._tally(rows)

    def _add_captions(self, stored: tuple[str, int, list], rows: list[Listed], tokenizer: Tokenizer | None) -> None:
        file, record, held = *stored[:2], set(map(tuple, stored[2]))
        for row in rows:
            encoded = {tuple(tokenizer.encode(caption)): caption for caption in row.captions} if tokenizer else {}
            if new := [caption for ids, caption in encoded.items() if ids not in held]:
                held.update(encoded)
                self.more_captions[file].setdefault(record, []).extend(new)
                self.counts["rows_merged"] += 1
                self._tally([row])
            else:
                self._skip([row], DUPLICATE, "the dataset already has this picture, with these captions")

    def _tally(self, rows: list[Listed]) -> None:
        for row in rows:
            if row.tallies:
                self.counts.update(row.tallies)
                shown = dict.fromkeys(self.unknown_characters + row.unknown)
                self.unknown_characters = "".join(shown)[:_CHARACTERS_SHOWN]

    def planned(self, *on_sides: int) -> Iterator[Planned]:
        query = f"SELECT pickled FROM planned WHERE side IN ({', '.join(map(str, on_sides))}) ORDER BY rowid"
        return (Planned._make(pickle.loads(pickled)) for (pickled,) in self._db.execute(query))
