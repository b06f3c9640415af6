"""Runs on each TPU VM, with its own old Python and no packages: python3 keeper.py SETTINGS

It runs the trainer, kills one that makes no progress, and afterwards deletes the TPU if nobody else has. So nothing
bills for long, whatever happens to the machine that started the run. It is started holding the lock, as descriptor 9.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

STALLED = 71
KEEP = "keep"
_LOCK = 9
_LOG_BYTES = 2**20
_REPAIRS = {b"REPAIRING", b"RESTARTING", b"UNHEALTHY_MAINTENANCE"}
_ATTEMPTS, _SECONDS_BETWEEN_ATTEMPTS = 60, 60


def _succeeds(command: list[str]) -> bool:
    try:
        return subprocess.run(command, timeout=120).returncode == 0
    except (OSError, subprocess.TimeoutExpired) as error:
        print(error, flush=True)
        return False


def _is_under_repair(describe: list[str]) -> bool:
    with suppress(OSError, subprocess.TimeoutExpired):
        return bool(_REPAIRS & set(subprocess.run(describe, stdout=subprocess.PIPE, timeout=120).stdout.split()))
    return False


def _linger(seconds: float, describe: list[str]) -> None:
    """`run` cannot start another trainer during a repair, so the time counts only from the end of one."""
    before = True
    while True:
        now = _is_under_repair(describe)
        if not (before or now):
            return
        time.sleep(seconds)
        before = now


def _watch(script: str, stall_seconds: float) -> int:
    """The script's exit status, as a shell gives it."""
    heartbeat = Path("heartbeat").absolute()
    heartbeat.touch()
    environment = {**os.environ, "MESH_DALLE_HEARTBEAT": str(heartbeat)}
    with subprocess.Popen(["sh", "-c", script], env=environment, pass_fds=[_LOCK], start_new_session=True) as trainer:
        Path("group").write_text(str(trainer.pid))
        while time.time() - heartbeat.stat().st_mtime < stall_seconds:
            with suppress(subprocess.TimeoutExpired):
                status = trainer.wait(1)
                return status if status >= 0 else 128 - status
        print(f"The trainer has made no progress for {stall_seconds / 60:g} minutes, so it is killed.", flush=True)
        os.killpg(trainer.pid, signal.SIGKILL)
    return STALLED


def main(settings: dict) -> None:
    own = str(os.getpid())
    Path("keeper").write_text(own)
    status = _watch(settings["script"], settings["stall_seconds"])
    header = f"mesh-dalle-run:{status}:{Path('fingerprint').read_text().strip()}\n"
    Path("ending").write_bytes(header.encode() + Path("log").read_bytes()[-_LOG_BYTES:])
    _succeeds(settings["upload"])  # the VM's own log goes with the TPU
    Path("status").write_text(str(status))
    os.close(_LOCK)

    if not settings["delete"]:
        return
    _linger(settings["linger_seconds"], settings["describe"])
    for _ in range(_ATTEMPTS):
        superseded = Path("keeper").read_text() != own
        if superseded or Path(KEEP).exists() or _succeeds(settings["delete"]):
            return
        time.sleep(_SECONDS_BETWEEN_ATTEMPTS)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
