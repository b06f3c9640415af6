"""SIGTERM and Ctrl-C: wait for a checkpoint if there is unsaved work, and stop at once if there is none."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mesh_dalle.errors import Interrupted


@dataclass
class StopRequest:
    made: bool = False
    unsaved_work: bool = False


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()

    def handle(number: int, frame: object) -> None:
        insisted, request.made = request.made and number == signal.SIGINT, True
        if insisted or not request.unsaved_work:
            raise Interrupted("Stopped. The same command carries on from what was last saved.")

    before = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
