"""An engine that trains in NumPy, for tests of what the loop and the trainer decide. It builds no model's graph.

It reads the real batches and writes real checkpoints. Their variables begin as those of the `project`, whatever the
config's sizes, and each step moves them by a digest of its batch, so a resume that reads other data ends elsewhere.
"""

import itertools
import zlib
from contextlib import closing
from functools import partial

import numpy as np
import shapes

from mesh_dalle.engines import host
from mesh_dalle.engines.interface import ON_THE_CPU, Engine, Trainer
from mesh_dalle.runs import checkpoints


def _sums(config, batch):
    """The loss is a number in [0, 1) that depends on the whole batch."""
    examples = batch["weight"].sum() if "weight" in batch else config.train_batch_size
    loss = zlib.crc32(b"".join(batch[name].tobytes() for name in sorted(batch))) / 2**32
    sums = {"examples": np.float64(examples), "loss": np.float64(loss * examples)}
    return sums | ({"code_counts": np.ones(config.num_tokens)} if config.model_type == "vae" else {})


class _Evaluator:
    def __init__(self, job):
        self.job = job

    def evaluate(self, batches, count, advance):
        with closing(host.read(batches)) as read:
            each = [_sums(self.job.config, batch) for batch in itertools.islice(read, count)]
        return {name: sum(sums[name] for sums in each) for name in each[0]}


class _Trainer(Trainer):
    def __init__(self, job, batches, first_variables):
        self._job, self._batches, self._variables = job, batches, first_variables
        self._input = None

    def train(self, loop):
        config = self._job.config
        if loop.step and not self._input:
            saved = checkpoints.Checkpoint(config.model_path, loop.step)
            self._variables = dict(zip(self._variables, saved.read(self._variables), strict=True))
        self._input = self._input or host.read(partial(self._batches, loop.step))
        loop.begin()
        for step, batch in enumerate(self._input, loop.step + 1):
            sums = _sums(config, batch) | {"gradient_norm": np.float64(1)}
            self._variables = {name: x + np.float32(1e-5 * sums["loss"]) for name, x in self._variables.items()}
            loop.record(step, sums)
            if loop.needs_pause(step) and not loop.pause(self):
                return
        loop.pause(self)

    def is_finite(self):
        return all(np.isfinite(x).all() for x in self._variables.values())

    def save(self, checkpoint):
        checkpoints.write(checkpoint, self._variables.items())

    def copied(self):
        return partial(checkpoints.write, tensors=self._variables.items())

    def runner(self, checkpoint):
        return _Evaluator(self._job)

    def close(self):
        if self._input:
            self._input.close()


class FakeEngine(Engine):
    """Stored models are encoded, sampled and evaluated by the `real` engine. Training here draws no sheets."""

    description, device_count, device_kind, is_tpu = f"{ON_THE_CPU}, through NumPy", None, "", False

    def __init__(self, project, real):
        self._project, self._real = project, real

    def trainer(self, job, batches, init_from=None):
        trained = shapes.variables(getattr(self._project, job.config.model_type))
        del trained["global_step"]
        names = [name for name in trained if job.config.ema_decay or not name.endswith("/average")]
        names.sort(key=lambda name: ("/optimizer/" in name, name.endswith("/average"), name))  # a file for each kind
        return _Trainer(job, batches, {name: trained[name] for name in names})

    def runner(self, job, checkpoint):
        return self._real.runner(job, checkpoint)

    def device_memory(self):
        return 0
