"""SIGTERM and Ctrl-C: wait for a checkpoint if there is unsaved work, and stop at once if there is none."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mesh_dalle.console import say
from mesh_dalle.errors import Interrupted

_STOPS = (signal.SIGTERM, signal.SIGINT)


@dataclass
class StopRequest:
    made: bool = False
    unsaved_work: bool = False


@contextmanager
def _acknowledged(request: StopRequest) -> Iterator[None]:
    """Answers from a thread, since Python's handler cannot run until TensorFlow returns from a step or a TPU loop."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def answer() -> None:
        while number := reader.recv(1):
            if number[0] in _STOPS and request.unsaved_work:
                say("Stopping once the steps under way are done and saved. A second Ctrl-C skips the save.")
                return

    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    thread = threading.Thread(target=answer, daemon=True)
    thread.start()
    with reader, writer:
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            writer.shutdown(socket.SHUT_WR)
            thread.join()


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()

    def handle(number: int, frame: object) -> None:
        insisted, request.made = request.made and number == signal.SIGINT, True
        if insisted or not request.unsaved_work:
            raise Interrupted("Stopped. The same command carries on from what was last saved.")

    before = {number: signal.signal(number, handle) for number in _STOPS}
    try:
        with _acknowledged(request):
            yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
