"""Fails one of a trainer's requests to the bucket, and checks what it then says and what it leaves."""

import json
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import fake_bucket
import shapes
from fake_bucket import URL

from mesh_dalle.runs import checkpoints

# No schedule follows train_steps, so a short run is the start of a longer one.
_KEYS = {"steps_per_checkpoint": 2, "max_checkpoints": 1, "lr_decay": "none", "warmup_steps": 0}
_NOISE = {"vae": {"temp_anneal_steps": 9}, "dalle": {"residual_dropout": 0.1}}
_UNTRUE = re.compile("damaged|missing|no whole|no checkpoint|there is no|nothing is at|not a mesh-dalle|any more")


class Outcome(NamedTuple):
    status: int
    seconds: float


class Trials:
    """Of a command that starts, or resumes from `first_step`, trains two steps, saves, and deletes what is older."""

    def __init__(self, bucket, project, scratch, kind, engine, first_step):
        self._bucket, self._first_step, self._last_step, self._recovered = bucket, first_step, first_step + 2, set()
        bucket.hold_only({})
        data = shapes.build_dataset(project.source, f"{URL}/data", "--eval-fraction", 0, "--shard-size", 48)
        keys = _KEYS | _NOISE[kind] | {"model_path": f"{URL}/run", "dataset": {"train_path": data}}
        if kind == "dalle":
            shapes.run("export", project.vae, "--out", keys.setdefault("vae_model", f"{URL}/vae"))
        self._command = [
            *project.command(kind, scratch / "run", train_steps=self._last_step, **keys),
            "--engine",
            engine,
        ]
        empty = bucket.objects()
        shapes.run(*self._command)
        self._expected = self._variables()
        bucket.hold_only(empty)
        if first_step:
            shapes.run(*self._command, "--set", f"train_steps={first_step}")
        self._before = bucket.objects()
        bucket.watch()
        shapes.run(*self._command)
        self.requests = [served.request for served in bucket.served()]

    def _variables(self):
        with tempfile.TemporaryDirectory() as folder:
            found = shapes.variables(fake_bucket.download(self._bucket, "run", Path(folder)))
        return {name: x.tobytes() for name, x in found.items()}

    def _whole_steps(self):
        with tempfile.TemporaryDirectory() as folder:
            fake_bucket.download(self._bucket, "run", Path(folder))
            return [checkpoints.Checkpoint(folder, step).verified().step for step in checkpoints.steps_in(folder)]

    def _check_finished(self, said):
        assert self._variables() == self._expected
        lines = self._bucket.objects().get("run/metrics.jsonl", b"").splitlines()
        logged = [json.loads(line)["step"] for line in lines]
        steps = list(range(2, self._last_step + 1, 2))
        assert logged == steps or (logged == steps[:-1] and "lack their last lines" in said), (logged, said)

    def _check_recovery(self, said):
        """Once for each state that failures leave, counting as one those that differ only in what no run reads."""
        varying = re.compile(r"tfevents|\.lock|\.tmpcompose|_temp/")
        state = frozenset(
            (varying.search(name)[0], None)
            if varying.search(name)
            else (name, content.count(b"\n") if name.endswith((".jsonl", "run.json")) else content)
            for name, content in self._bucket.objects().items()
        )
        if state not in self._recovered:
            again = shapes.run(*self._command).err
            assert "damaged" not in again, again
            self._check_finished(said)
            self._recovered.add(state)

    def fail(self, fault):
        """None if this time the command did not make that request."""
        self._bucket.hold_only(self._before)
        self._bucket.watch(fault)
        started = time.perf_counter()
        status, _, said = shapes.attempt(*self._command)
        outcome, served = Outcome(status, time.perf_counter() - started), self._bucket.served()
        self._bucket.watch()
        if fault.first not in [each.request for each in served]:
            return None
        assert status in (0, 1) and not _UNTRUE.search(said), said
        assert len(served) < 2 * len(self.requests), "it went on retrying"
        whole = self._whole_steps()
        assert max(whole, default=0) >= self._first_step, said
        assert {int(step) for step in re.findall(r"step (\d+) is (?:sound|saved)", said)} <= set(whole), said
        if status == 0:
            self._check_finished("")
        else:
            assert re.search(rf"\b{fault.status}\b|listing it failed|could not look up|out of reach", said), said
            self._check_recovery(said)
        return outcome
