"""Files that only grow. A local one gets each piece at once; one in a bucket gets them in batches, from a thread."""

import io
import json
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

from mesh_dalle import storage
from mesh_dalle.errors import Failure

SECONDS_BETWEEN_UPLOADS = 20  # an object takes one write a second, and each upload is five requests
_TAIL_BYTES = 2**20
_LAST_LINES_BYTES = 2**13


def _step_of(line: bytes) -> int | None:
    try:
        step = json.loads(line)["step"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return step if isinstance(step, int) and line.endswith(b"\n") else None


def _sound_tail(file: IO[bytes], size: int, last_step: int) -> tuple[int, bytes, int]:
    """How many bytes stay as they are, the lines to put after them, and the last step that is then left, or 0.

    Lines that are torn, repeated or past `last_step` go. They lie at the end, so only that is read.
    """
    length = _TAIL_BYTES
    while True:
        start = file.seek(max(0, size - length))
        unchanged = start + (len(file.readline()) if start else 0)
        moved, latest, dropped = [], 0, False
        for line in file:
            step = _step_of(line)
            if step is None or not latest < step <= last_step:
                dropped = True
                continue
            latest = step
            if dropped:
                moved.append(line)
            else:
                unchanged += len(line)
        if latest or not start:
            return unchanged, b"".join(moved), latest
        length *= 4


def last_lines(file: IO[bytes]) -> list[dict[str, Any]]:
    file.seek(max(0, file.seek(0, 2) - _LAST_LINES_BYTES))
    return [json.loads(line) for line in file if _step_of(line) is not None]


def trim(file: IO[bytes], last_step: int) -> int:
    """Of JSON lines, open for reading and appending. Returns the last step that is left, or 0."""
    unchanged, moved, latest = _sound_tail(file, file.seek(0, 2), last_step)
    file.seek(unchanged)
    file.truncate()
    file.write(moved)
    file.flush()
    return latest


class LocalLog:
    def __init__(self, path: str, last_step: int | None) -> None:
        self._path = path
        self._found: list[dict[str, Any]] = []
        if last_step is not None and storage.exists(path):
            with storage.open_file(path, "a+b") as file:
                trim(file, last_step)
                self._found = last_lines(file)

    def lines_found(self) -> list[dict[str, Any]]:
        """The last of those that earlier starts wrote."""
        return self._found

    def append(self, data: bytes) -> None:
        with storage.open_file(self._path, "ab") as file:
            file.write(data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class BucketLog:
    """Its earlier lines are downloaded, trimmed and uploaded once, while training starts. Then only new ones go up.

    What fails to go up is kept for the next upload, and only `flush` reports it.
    """

    def __init__(self, path: str, last_step: int | None, check_claim: Callable[[], None]) -> None:
        self._path, self._last_step, self._check_claim = path, last_step, check_claim
        self._file: IO[bytes] | None = None
        self._stored: int | None = 0 if last_step is None else None  # bytes in the bucket; None until it is trimmed
        self._unsent, self._found = deque[bytes](), list[dict[str, Any]]()
        self._sent_at, self._thread = time.monotonic(), ThreadPoolExecutor(1)
        self._upload = self._thread.submit(self._send)

    def _earlier(self) -> bytes:
        if self._stored == 0 or not storage.exists(self._path):
            self._stored = 0
            return b""
        if self._stored:
            return storage.read_bytes(self._path)[: self._stored]  # an upload that failed may have arrived
        lines = io.BytesIO(storage.read_bytes(self._path))
        trim(lines, self._last_step or 0)
        self._found = last_lines(lines)
        return lines.getvalue()

    def _write(self, data: bytes) -> int:
        """Returns how many bytes should now be there."""
        self._check_claim()
        if self._file is None:
            self._file = storage.open_file(self._path, "wb")
            self._file.write(data)
            self._file.flush()
            return len(data)
        self._file.write(data)
        self._file.flush()
        length = (self._stored or 0) + len(data)
        if storage.size(self._path) != length:  # TensorFlow repeats all of an append if its last request fails
            raise OSError(f"An upload to {self._path} arrived twice.")
        return length

    def _send(self) -> None:
        pieces = self._unsent.copy()
        try:
            if data := b"".join([b"" if self._file else self._earlier(), *pieces]):
                self._stored = self._write(data)
        except OSError:
            self._close_file()
            raise
        for _ in pieces:
            self._unsent.popleft()

    def _close_file(self) -> None:
        with suppress(OSError):  # closing tries the failed upload again
            if self._file:
                self._file.close()
        self._file = None

    def lines_found(self) -> list[dict[str, Any]]:
        self.flush()
        return self._found

    def append(self, data: bytes) -> None:
        self._unsent.append(data)
        if self._upload.done() and time.monotonic() - self._sent_at >= SECONDS_BETWEEN_UPLOADS:
            if isinstance(error := self._upload.exception(), Failure):  # such as another trainer's claim
                raise error
            self._sent_at, self._upload = time.monotonic(), self._thread.submit(self._send)

    def flush(self) -> None:
        """Tries twice, since a failure here stops the run."""
        if self._thread.submit(self._send).exception():  # in turn with the other uploads, whichever thread asks
            self._thread.submit(self._send).result()
        self._sent_at = time.monotonic()

    def close(self) -> None:
        self._thread.shutdown()
        self._close_file()


def open_log(path: str, last_step: int | None, check_claim: Callable[[], None]) -> LocalLog | BucketLog:
    """With `last_step`, JSON lines that are trimmed to it; without, a new file."""
    return BucketLog(path, last_step, check_claim) if storage.is_slow(path) else LocalLog(path, last_step)
