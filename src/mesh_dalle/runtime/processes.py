"""The processes that run one command together, one on each host. Usually there is only this one."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

from mesh_dalle.errors import UserError

T = TypeVar("T")


class Rendezvous(NamedTuple):
    address: str
    processes: int
    process_id: int


class Processes:
    """All must call the same methods in the same order. Values travel as JSON."""

    index, count = 0, 1

    @property
    def is_first(self) -> bool:
        """The first writes the logs, and whatever else is written once."""
        return self.index == 0

    @cached_property
    def aside(self) -> "Processes":
        """The same processes, for one other thread, whose calls then need be in order only among themselves."""
        return self

    def gather(self, value: T) -> list[T]:
        """Waits for every process's value."""
        return [value]

    def any_lately(self, flag: bool) -> bool:
        """Like `any`, between steps. It does not wait for the devices, so the answer may be a few calls old."""
        return flag

    def ending_together(self) -> AbstractContextManager[None]:
        """Around a whole command: a failure or a stop in any process ends them all, with its message and status."""
        return nullcontext()

    def wait(self) -> None:
        self.gather(None)

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def from_first(self, action: Callable[[], T]) -> T:
        """Only the first process acts. All wait for it, and get its result."""
        return cast(T, self.gather(action() if self.is_first else None)[0])

    def check_same(self, facts: Mapping[str, Any]) -> None:
        first, *others = self.gather(dict(facts))
        for index, theirs in enumerate(others, 1):
            for name in (name for name in first if theirs.get(name) != first[name]):
                raise UserError(
                    f"{name} is {first[name]} on host 0, but {theirs.get(name)} on host {index}. Run the same command "
                    "on every host, with paths that all of them share, such as gs://."
                )


ALONE = Processes()
