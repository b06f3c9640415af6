"""Every row of the sources, in a temporary SQLite file, which groups and shuffles them in constant memory."""

import hashlib
import json
import os
import sqlite3
import stat
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mesh_dalle.datasets.sources.rows import Location, Problem, Row
from mesh_dalle.datasets.tokenizer import clean_caption

MAX_CAPTION_LENGTH = 2000


class Entry(NamedTuple):
    """An image with the captions of all the rows that name it."""

    position: int  # in the shuffled order, from 1
    location: Location
    captions: list[str]


def seeded_hash(seed: int, data: bytes) -> int:
    """Uniform over [0, 2**63), and the same on every machine."""
    return int.from_bytes(hashlib.sha256(b"%d:" % seed + data).digest()[:8], "big") >> 1


def _file_state(location: Location) -> tuple[int, int] | Problem:
    """The image's length and when its file last changed."""
    try:
        state = os.stat(location.path)
    except OSError as error:
        return Problem("missing image", error.strerror or str(error))
    length = state.st_size if location.length is None else location.length
    if not length or not stat.S_ISREG(state.st_mode):
        return Problem("empty image", "it has no bytes")
    return length, state.st_mtime_ns


class Index:
    def __init__(self, rows: Iterable[Row], seed: int) -> None:
        # "" is a file that SQLite deletes itself. The tokenizer's trainer reads captions from a thread of its own.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.create_function("shuffled", 1, lambda number: seeded_hash(seed, b"%d" % number))
        self._digest = hashlib.sha256()
        self.rows = self.skipped = 0
        # Users' text is stored as JSON and paths as bytes, because a file's name need not be valid Unicode.
        self._db.execute("CREATE TABLE rows (origin, reason, detail, path, start, length, size, captions, cut)")
        self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", map(self._values, rows))
        self._db.execute("CREATE INDEX by_image ON rows (path, start)")
        self._db.execute(
            "CREATE TABLE images AS SELECT path, start, length, size FROM rows WHERE reason IS NULL "
            "GROUP BY path, start ORDER BY shuffled(MIN(rowid))"
        )
        self.images, self.image_bytes = self._one("SELECT COUNT(*), TOTAL(size) FROM images")
        self.digest = self._digest.hexdigest()  # changes with any caption, and any image's name, length or date

    def _values(self, row: Row) -> tuple[Any, ...]:
        self.rows += 1
        origin = json.dumps([row.source, row.line, row.image])
        whole = [caption for caption in map(clean_caption, row.captions or ()) if caption]
        if row.problem or not row.location:
            state: tuple[int, int] | Problem = row.problem or Problem("missing image", "the row names none")
        elif row.captions is not None and not whole:
            state = Problem("no caption", "the caption is empty or absent")
        else:
            state = _file_state(row.location)
        if isinstance(state, Problem) or not row.location:
            self.skipped += 1
            self._digest.update(b"skipped")
            return origin, state[0], json.dumps(state[1]), *[None] * 6
        captions = json.dumps([caption[:MAX_CAPTION_LENGTH].rstrip() for caption in whole])
        cut = sum(len(caption) > MAX_CAPTION_LENGTH for caption in whole)
        path, start, length = row.location
        self._digest.update(f"{os.path.basename(path)!a} {start} {state} {captions}".encode())
        return origin, None, None, os.fsencode(os.path.abspath(path)), start, length, state[0], captions, cut

    def _one(self, query: str) -> Any:
        return self._db.execute(query).fetchone()

    def close(self) -> None:
        self._db.close()

    def entries(self, after: int = 0) -> Iterator[Entry]:
        query = "SELECT rowid, path, start, length FROM images WHERE rowid > ? ORDER BY rowid"
        for position, path, start, length in self._db.execute(query, [after]):
            rows = self._db.execute(
                "SELECT captions FROM rows WHERE path = ? AND start = ? ORDER BY rowid", (path, start)
            )
            captions = dict.fromkeys(caption for (listed,) in rows for caption in json.loads(listed))
            yield Entry(position, Location(os.fsdecode(path), start, length), list(captions))

    def skip_image(self, position: int, reason: str, detail: str) -> None:
        """Skips every row that names an image which turned out not to decode."""
        image = "SELECT path, start FROM images WHERE rowid = ?"
        update = f"UPDATE rows SET reason = ?, detail = ? WHERE (path, start) = ({image})"
        self.skipped += self._db.execute(update, (reason, json.dumps(detail), position)).rowcount

    def skipped_rows(self) -> Iterator[dict[str, Any]]:
        query = "SELECT origin, reason, detail FROM rows WHERE reason IS NOT NULL ORDER BY rowid"
        for origin, reason, detail in self._db.execute(query):
            source, line, image = json.loads(origin)
            yield {"source": source, "line": line, "image": image, "reason": reason, "detail": json.loads(detail)}

    def has_captions(self) -> bool:
        return bool(self._one("SELECT 1 FROM rows WHERE captions != '[]' LIMIT 1"))

    def counts(self) -> dict[str, Any]:
        merged, uncaptioned, cut = self._one(
            "SELECT TOTAL(named - 1), TOTAL(bare), TOTAL(cut) FROM (SELECT COUNT(*) AS named, "
            "MIN(captions = '[]') AS bare, TOTAL(cut) AS cut FROM rows WHERE reason IS NULL GROUP BY path, start)"
        )
        reasons = "SELECT reason, COUNT(*) FROM rows WHERE reason IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 1"
        return {
            "rows": self.rows,
            "rows_merged": int(merged),
            "rows_skipped": self.skipped,
            "skipped_by_reason": dict(self._db.execute(reasons).fetchall()),
            "captions_cut": int(cut),
            "images_without_caption": int(uncaptioned),
        }
