"""The memory that this process can still take. A container or a scheduler may allow less than the machine has."""

from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, in cgroups version 2 and 1


def free_bytes() -> int:
    free, used = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controller in _LIMIT_FILES else ():
            with suppress(OSError, ValueError):  # it is outside the container, or says "max"
                free = min(free, int((_ROOT / controller / group / _LIMIT_FILES[controller]).read_text()) - used)
    return free
