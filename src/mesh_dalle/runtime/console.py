"""Messages and progress. All of it goes to standard error, which leaves standard output to results."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import IO, Any, cast

from mesh_dalle.errors import UserError

_SECONDS_BETWEEN_LOG_LINES = 15
_silent = False
_warned: ContextVar[set[str] | None] = ContextVar("warned", default=None)  # within `only_warnings`
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


class _Stderr(io.TextIOBase):
    """A closed pipe or terminal must not stop the work, nor change the exit status when Python flushes at the end."""

    def write(self, text: str) -> int:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())
        return len(text)

    def isatty(self) -> bool:
        return sys.stderr.isatty()


def heartbeat() -> None:
    """Shows a watchdog, such as that of `tpu run`, that work is being done."""
    if path := os.environ.get("MESH_DALLE_HEARTBEAT"):
        with suppress(OSError):
            os.utime(path)


def silence() -> None:
    """For a host whose messages would only repeat the first one's."""
    global _silent
    _silent = True


@contextmanager
def muted() -> Iterator[None]:
    global _silent
    before, _silent = _silent, True
    try:
        yield
    finally:
        _silent = before


@contextmanager
def only_warnings() -> Iterator[None]:
    """For work whose caller reports the progress itself, with `tell`. Each warning is given once."""
    token = _warned.set(set())
    try:
        yield
    finally:
        _warned.reset(token)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """For work whose warnings are meant for someone who does not see the console."""
    token = _collected.set(warnings := list[str]())
    try:
        yield warnings
    finally:
        _collected.reset(token)


def say(message: str, *, always: bool = False) -> None:
    heartbeat()
    if always or (not _silent and _warned.get() is None):
        _Stderr().write(f"{message}\n")


def tell(message: str) -> None:
    """`say`, even within `only_warnings`."""
    say(message, always=not _silent)


def warn(message: str) -> None:
    if (collected := _collected.get()) is not None:
        collected.append(message)
    elif message not in (_warned.get() or ()):
        tell(f"warning: {message}")
    if (warned := _warned.get()) is not None:
        warned.add(message)


def agrees(question: str) -> bool:
    if not sys.stdin.isatty():
        raise UserError(f"{question} There is no terminal to ask at, so add --yes if you mean it.")
    say(f"{question} [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields `advance(n)`. A terminal gets a bar with the time left; a log file gets a line now and then."""
    if sys.stderr.isatty() and not _silent:
        from rich import progress as bars
        from rich.console import Console

        columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn())
        console = Console(file=cast(IO[str], _Stderr()))
        # Rich would otherwise put itself in the place of `sys.stderr`, which this console writes to.
        options: dict[str, Any] = {"transient": True, "redirect_stderr": False, "redirect_stdout": False}
        with bars.Progress(*columns, bars.TimeRemainingColumn(), console=console, **options) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda count: bar.advance(task, count)
        return

    first, started = done, time.monotonic()
    reported = started

    def advance(count: int) -> None:
        nonlocal done, reported
        done += count
        now = time.monotonic()
        if now - reported >= _SECONDS_BETWEEN_LOG_LINES and done > first:
            reported = now
            left = f" of {total:,}, {duration((total - done) * (now - started) / (done - first))} left" if total else ""
            tell(f"{label}: {done:,}{left}")

    yield advance
