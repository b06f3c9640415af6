"""How long a save holds up two hosts, on a slow fake bucket: python -m benchmarks.saving"""

import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import commands
from tests import fake_bucket

_SECONDS_A_REQUEST, _BYTES_A_SECOND = 0.1, 20e6
_SAVES, _STEPS_APART = 3, 200
_TIMED = """
import sys, time
from mesh_dalle.cli.main import main
from mesh_dalle.training.loop import TrainingLoop
from mesh_dalle.training.saving import Saves

def timed(method):
    def call(*arguments):
        started, result = time.perf_counter(), method(*arguments)
        print(method.__name__, time.perf_counter() - started, flush=True)
        return result
    return call

TrainingLoop.pause, Saves._save = timed(TrainingLoop.pause), timed(Saves._save)
sys.exit(main(sys.argv[1:]))
"""


def main(scratch: Path) -> None:
    settings = {"dataset.train_path": commands.build_emoji(scratch / "emoji"), "model_path": f"{fake_bucket.URL}/run"}
    settings |= {"train_steps": _SAVES * _STEPS_APART + 1, "steps_per_checkpoint": _STEPS_APART, "lr_decay": "none"}
    settings |= {
        "convblocks": [[2, 256, 1]],
        "optimizer": "adam",
        "train_batch_size": 4,
        "eval_steps": 0,
        "predict_steps": 0,
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2, "--process-id"]
    with fake_bucket.running(scratch) as (bucket, environment):
        bucket.slow_down(_SECONDS_A_REQUEST, _BYTES_A_SECOND)
        environment = os.environ | environment | {"no_grpc_proxy": "127.0.0.1"}
        each = (commands.words("train-vae", "--model", "vae_demo", *meeting, x, settings=settings)[3:] for x in (0, 1))
        options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
        hosts = [subprocess.Popen([sys.executable, "-c", _TIMED, *words], **options) for words in each]
        said, _ = (host.communicate()[0] for host in hosts)
        size = sum(map(len, bucket.objects(f"run/model.ckpt-{_STEPS_APART}.").values()))
    if any(host.returncode for host in hosts):
        sys.exit("A host failed.")
    held, saved = (statistics.mean(map(float, re.findall(rf"{x} (\S+)", said)[:_SAVES])) for x in ("pause", "_save"))
    print(f"A save of {size / 1e6:.0f} MB takes {saved:.1f} s. Training waits {held:.2f} s, or {held / saved:.1%}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
