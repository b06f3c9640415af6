"""SIGTERM, SIGHUP and Ctrl-C: wait for a save if there is unsaved work, and stop at once if there is none."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from mesh_dalle.errors import Interrupted
from mesh_dalle.runtime import exits
from mesh_dalle.runtime.console import say

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SAVING = "Stopping once the work under way is done and saved. A second Ctrl-C skips the save."
_SKIPPED = "Stopped at once. All that was saved before is sound."
_STOPPED = "Stopped. The same command carries on from what was last saved."


@dataclass
class StopRequest:
    made: bool = False
    unsaved_work: bool = False
    by_signal: int | None = None
    may_exit: bool = True  # at a second Ctrl-C. A notebook's kernel is not ours to end.

    def raise_if_signalled(self, message: str) -> None:
        """Even if the last step had begun, since the caller's next job must not start."""
        if self.by_signal:
            raise (
                KeyboardInterrupt(message)
                if self.by_signal == signal.SIGINT and not self.may_exit
                else Interrupted(message)
            )


def _answer(request: StopRequest, signals: socket.socket) -> None:
    """In a thread. Python's handler cannot run until a step or a TPU loop returns, and then sees two signals as one."""
    asked = False
    while number := signals.recv(1):
        if number[0] == signal.SIGINT and asked:
            say(_SKIPPED)
            exits.at_once(Interrupted.status)
        if number[0] in _STOPS and not asked:
            asked = True
            if request.unsaved_work:
                say(_SAVING)


@contextmanager
def _answered(request: StopRequest) -> Iterator[None]:
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    thread = threading.Thread(target=_answer, args=(request, reader), daemon=True)
    thread.start()
    with reader, writer:
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            writer.shutdown(socket.SHUT_WR)
            thread.join()


@contextmanager
def stop_requests(given: StopRequest | None = None) -> Iterator[StopRequest]:
    request = given or StopRequest()
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield request
        return

    def handle(number: int, frame: object) -> None:
        first, request.made = request.by_signal is None, True
        request.by_signal = request.by_signal or number
        if first and not request.unsaved_work:
            raise Interrupted(_STOPPED)
        if first and not request.may_exit:
            say(_SAVING)
        elif number == signal.SIGINT and not request.may_exit:
            raise KeyboardInterrupt(_SKIPPED)

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    before = {number: signal.signal(number, handle) for number in _STOPS if number != signal.SIGHUP or not under_nohup}
    try:
        with _answered(request) if request.may_exit else nullcontext():
            yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
