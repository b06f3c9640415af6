"""What a long log adds to a resume, on a disk and on a fake bucket: python -m benchmarks.resuming"""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import commands
from mesh_dalle.runs import checkpoints
from tests import fake_bucket

_QUIET = {"iterations": 1, "eval_steps": 0, "predict_steps": 0}


def _aged(run: Path, steps: int) -> Path:
    """A copy of a run of one step that looks as if it had logged `steps`."""
    folder, first = shutil.copytree(run, run.with_name(f"run-{steps}")), checkpoints.Checkpoint(str(run), 1)
    names = [name for name in first.shapes if name != checkpoints.STEP]
    checkpoints.write(checkpoints.Checkpoint(str(folder), steps), zip(names, first.read(names), strict=True))
    (line,) = commands.logged(run)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line | {"step": n + 1}) + "\n" for n in range(steps)))
    return folder


def _seconds(settings: dict) -> tuple[float, float]:
    """To the end of the first step, and to the end of the command, which saves that step."""
    started = time.perf_counter()
    command = commands.words("train-vae", "--model", "vae_demo", settings=settings)
    with subprocess.Popen(command, stderr=subprocess.PIPE) as trainer:
        (stepped,) = [time.perf_counter() for line in trainer.stderr or [] if line.startswith(b"step ")]
    if trainer.returncode:
        raise SystemExit(f"The trainer exited with status {trainer.returncode}.")
    return stepped - started, time.perf_counter() - started


def main(scratch: Path) -> None:
    settings = _QUIET | {"dataset.train_path": commands.build_emoji(scratch / "emoji")}
    first = settings | {"model_path": scratch / "run", "train_steps": 1}
    commands.run("train-vae", "--model", "vae_demo", settings=first)
    commands.print_header("Log lines", "Where", "To the first step", "To the first save")
    with fake_bucket.running(scratch) as (bucket, environment):
        os.environ.update(environment)
        paths = {}
        for lines in (30_000, 300_000):
            paths["disk", lines] = folder = _aged(scratch / "run", lines)
            paths["bucket", lines] = fake_bucket.upload(bucket, folder, folder.name)
        os.sync()
        runs: dict[tuple[str, int], list] = {case: [] for case in sorted(paths)}
        for steps, (where, lines) in itertools.product(
            range(1, 5), runs
        ):  # in turn, as a shared machine's speed drifts
            keys = {"model_path": paths[where, lines], "train_steps": lines + steps}
            runs[where, lines].append(_seconds(settings | keys))
    for (where, lines), times in runs.items():
        commands.print_row(f"{lines:,}", where, *(f"{min(each):.1f} s" for each in zip(*times, strict=True)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
