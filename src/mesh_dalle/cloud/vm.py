"""The commands that start one detached trainer on a TPU VM, and ask how it is doing.

They all go to worker 0: on a pod, one client drives every host. No connection is kept open.
"""

import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mesh_dalle.cloud import gcloud
from mesh_dalle.cloud.job import CONFIG_FILE, REQUIREMENTS_FILE, Job
from mesh_dalle.cloud.order import Order

ARCHIVE = "mesh-dalle-job.tar.gz"
FOLDER = ".mesh-dalle-run"  # in the home folder
INSTALL_FAILED = 70
_ENTER = f"set -e; mkdir -p {FOLDER}; cd {FOLDER}"
_TIMEOUT = 300  # gcloud itself tries ten times while a new key reaches the VM


@dataclass(frozen=True)
class Report:
    running: bool
    status: int | None  # None unless a trainer has exited by itself; a reboot leaves none
    fingerprint: str
    log: bytes


def trainer_command(order: Order, job: Job, workers: Sequence[str]) -> list[str]:
    environment, target = ["PYTHONUNBUFFERED=1"], "local"
    if "-pod" in order.runtime:  # the worker on each host holds the chips, so the client must not
        environment += ["TPU_LOAD_LIBRARY=0", f"TPU_NAME={order.tpu.name}"]
        target = ",".join(f"grpc://{worker}" for worker in workers)
    elif order.runtime.endswith("-pjrt"):
        environment += ["NEXT_PLUGGABLE_DEVICE_USE_C_API=true", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH=/lib/libtpu.so"]
    arguments = [f"train-{job.config.model_type}", "--model", CONFIG_FILE, "--tpu", target]
    return ["env", *environment, "python3", "-m", "mesh_dalle", *arguments]


@dataclass(frozen=True)
class Vm:
    order: Order

    def _gcloud(self, *arguments: str) -> list[str]:
        zone = self.order.tpu.zone
        flags = [f"--project={zone.project}", f"--zone={zone.name}", "--worker=0", "--quiet"]
        return ["gcloud", "compute", "tpus", "tpu-vm", *arguments, *flags, *["--internal-ip"] * self.order.internal_ips]

    def _ssh(self, *steps: str) -> list[str]:
        return [*self._gcloud("ssh", self.order.tpu.name), f"--command={'; '.join([_ENTER, *steps])}"]

    def copy_command(self) -> list[str]:
        return self._gcloud("scp", ARCHIVE, f"{self.order.tpu.name}:{ARCHIVE}")

    def start_command(self, job: Job, workers: Sequence[str]) -> list[str]:
        """The trainer inherits a lock. So gcloud may repeat this after a broken connection, and start no second one."""
        install = f"python3 -m pip install --user --quiet --no-warn-script-location -r {REQUIREMENTS_FILE}"
        train = shlex.join(trainer_command(self.order, job, workers))
        # `python3 -m` finds the package in the current folder before any other copy.
        script = f"(cd job && {install} || exit {INSTALL_FAILED}; {train}); echo $? >status"
        return self._ssh(
            "exec 9>lock",
            "flock -w 2 9 || exit 0",
            f"echo {job.fingerprint} >fingerprint",
            "rm -rf job status",
            "mkdir job",
            f"tar -xmzf ../{ARCHIVE} -C job",
            f"setsid -f sh -c {shlex.quote(script)} >log 2>&1 </dev/null",
        )

    def report_command(self, offset: int) -> list[str]:
        """Reads the log after the state, so that the log of a trainer that has ended is whole."""
        return self._ssh(
            "touch fingerprint log status",
            "if flock -sn lock true; then state=$(cat status); else state=running; fi",
            'echo "mesh-dalle-run:$state:$(cat fingerprint)"',
            f"tail -c +{offset + 1} log",
        )

    def start(self, job: Job, archive: bytes, workers: Sequence[str]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, ARCHIVE).write_bytes(archive)
            gcloud.call(self.copy_command(), _TIMEOUT, folder)
        gcloud.call(self.start_command(job, workers), _TIMEOUT)

    def report(self, offset: int) -> Report:
        """With the log from byte `offset` on."""
        output = gcloud.call(self.report_command(offset), _TIMEOUT)
        header = re.search(rb"mesh-dalle-run:(running|\d*):(\w*)\n", output)  # a login script may print before it
        if not header:
            raise gcloud.GcloudFailed(f"The TPU VM gave an answer that makes no sense: {output[:200]!r}")
        status = int(header[1]) if header[1].isdigit() else None
        return Report(header[1] == b"running", status, header[2].decode(), output[header.end() :])
