"""A folder that plays the TPU's workers and the buckets, behind the programs of stand_in_programs.py."""

import json
import os
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path


class FakeVm:
    def __init__(self, root):
        self.root, self.home, self.bucket = root, root / "homes" / "0", root / "buckets" / "bucket"
        self.bucket.mkdir(parents=True)
        (root / "settings.json").write_text("{}")
        for folder, program in (("bin", "gcloud"), ("vm-bin", "python3")):
            command = [sys.executable, "-S", str(Path(__file__).with_name("stand_in_programs.py")), str(root), program]
            path = root / folder / program
            path.parent.mkdir()
            path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            path.chmod(0o755)

    def calls(self, name):
        path = self.root / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def trains_by(self, script):
        """Replaces the trainer with a shell script, in which $ROOT outlives a preemption."""
        (self.root / "script.sh").write_text(script)

    def has(self, name):
        return (self.root / name).exists()

    def state(self, name, worker=0):
        return self.home.with_name(str(worker)) / ".mesh-dalle-run" / name

    def boot(self):
        for worker in range(4):
            self.home.with_name(str(worker)).mkdir(parents=True, exist_ok=True)
        (self.root / "up").touch()

    def groups(self, worker=None):
        """Of the processes that were started on a worker, or on any, and still live."""
        home, alive = self.home.parent / ("" if worker is None else str(worker)), []
        for group in dict.fromkeys(call["group"] for call in self.calls("groups")):
            with suppress(OSError):
                if Path(f"/proc/{group}/cwd").resolve(strict=True).is_relative_to(home):
                    alive.append(group)
        return alive

    def kill(self, worker=None):
        """As a reboot does."""
        for group in self.groups(worker):
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)

    def halt(self):
        (self.root / "up").unlink(missing_ok=True)
        self.kill()
        shutil.rmtree(self.home.parent, ignore_errors=True)
