"""How long a config's step takes on the devices at hand."""

import time
from contextlib import closing
from typing import NamedTuple

from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.loading import replace
from mesh_dalle.config.schema import Config
from mesh_dalle.datasets import input_fns
from mesh_dalle.engines.interface import Engine, TrainingState
from mesh_dalle.runtime.processes import Processes
from mesh_dalle.steps.metrics import Sums

_WARM_UP, _SECONDS = 3, 1.0


class Timing(NamedTuple):
    flops_per_second: float
    start_seconds: float  # to build and compile a step

    def step_seconds(self, config: Config) -> float:
        return model_flops(config) / self.flops_per_second


class _Stopwatch:
    """A training loop that keeps nothing but the time of each step."""

    def __init__(self, processes: Processes) -> None:
        self.step, self.last_step, self._processes = 0, 200, processes
        self.marks: list[tuple[int, float]] = []

    def begin(self) -> None:
        pass

    def record(self, step: int, sums: Sums) -> None:
        self.step = step
        self.marks += [(step, time.monotonic())] if step >= _WARM_UP else []

    def needs_pause(self, step: int) -> bool:
        has_enough = len(self.marks) > 1 and self.marks[-1][1] - self.marks[0][1] > _SECONDS
        return self._processes.any_lately(has_enough) or step >= self.last_step

    def pause(self, state: TrainingState) -> bool:
        return False


def time_step(config: Config, engine: Engine) -> Timing:
    """It writes nothing."""
    started, watch, config = time.monotonic(), _Stopwatch(engine.processes), replace(config, {"iterations": _WARM_UP})
    with closing(engine.trainer(engine.job(config), lambda step: input_fns.random_batches(config))) as trainer:
        trainer.train(watch)
    (first_step, first), (last_step, last) = watch.marks[0], watch.marks[-1]
    seconds = (last - first) / (last_step - first_step)
    return Timing(model_flops(config) / seconds, first - started - first_step * seconds)
