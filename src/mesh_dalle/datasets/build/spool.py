"""Records that were made in the order of their archives, kept until they can be written in the shuffled order."""

import sqlite3
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from mesh_dalle.datasets.build.conversion import Converted, Record
from mesh_dalle.datasets.build.sources.rows import Problem

_SORTING_KIB = 8 << 10


class Spool:
    """An SQLite file, whose sorter reads and writes in long runs. It outlives an interruption."""

    def __init__(self, path: str) -> None:
        # The build holds its folder's lock, and SQLite's own fail on some network file systems.
        self._db = sqlite3.connect(f"file:{quote(path, errors='surrogateescape')}?nolock=1", uri=True)
        self._db.execute("PRAGMA page_size = 65536")
        self._db.execute(f"PRAGMA cache_size = -{_SORTING_KIB}")
        self._db.execute("CREATE TABLE IF NOT EXISTS made (position, held_out, reason, content)")

    def __len__(self) -> int:
        return self._db.execute("SELECT MAX(rowid) FROM made").fetchone()[0] or 0

    def add(self, results: Iterable[Converted]) -> None:
        rows = (
            (position, x.held_out, None, x.payload)
            if isinstance(x, Record)
            else (position, None, x.reason, x.detail.encode(errors="backslashreplace"))
            for position, x in results
        )
        with self._db:
            self._db.executemany("INSERT INTO made VALUES (?, ?, ?, ?)", rows)

    def shuffled(self, after: int) -> Iterator[Converted]:
        query = "SELECT * FROM made WHERE position > ? ORDER BY position"
        for position, held_out, reason, content in self._db.execute(query, [after]):
            yield position, Problem(reason, content.decode()) if reason else Record(content, bool(held_out))

    def close(self) -> None:
        self._db.close()
