"""Trains a model until a deadline, in stretches. After each it shows the model, and counts the steps anew.

The learning rate is constant until the cooldown, so until then `train_steps` can change at no cost.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mesh_dalle.config.schema import Config
from mesh_dalle.engines.interface import Engine
from mesh_dalle.errors import Interrupted
from mesh_dalle.runs import checkpoints, folders
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.training import trainer
from mesh_dalle.training.signals import StopRequest

_FIRST_STRETCH = 30  # seconds, with its start
_STRETCH_PER_PAUSE = 20  # so that showing takes a twentieth of the time
_LEAST_STRETCH = 90  # seconds


def steps_for(run: StoredModel | None, affordable: int, *, has_more_time: bool) -> int | None:
    """The `train_steps` that `affordable` more steps lead to, or None if the run keeps those that it has."""
    if not run:
        return max(affordable, 1)
    step, start = run.step, run.config.cooldown_start
    whole = math.ceil(round(step / (1 - run.config.cooldown_fraction), 3)) - step  # a cooldown that starts here
    if step <= start:
        # A whole cooldown is worth a few steps over the time. However late it is, it gets a short one.
        return step + max(affordable, whole if affordable >= whole - step / 20 else step // 10, 1)
    if not has_more_time:
        return None
    if start not in checkpoints.steps_in(run.folder):
        return step + affordable
    if run.config.held_steps(start + affordable) >= step:  # the trainer goes back to before the cooldown
        return start + affordable
    return step + max(0, min(affordable, whole - 1))


@dataclass
class _Stretch:
    """Listens to the log, and stops the trainer at a time or just before a step."""

    stop: StopRequest
    until: float
    before_step: float
    report: Callable[[int, Mapping[str, Any]], None]
    step_seconds: list[float] = field(default_factory=list)

    def metrics(self, kind: str, step: int, values: Mapping[str, Any]) -> None:
        if kind == "train":
            self.step_seconds.append(values["step_seconds"])
            self.report(step, values)
            self.stop.made |= time.monotonic() >= self.until or step >= self.before_step

    def picture(self, name: str, step: int, png: bytes) -> None:
        pass


@dataclass
class Pacer:
    engine: Engine
    config_for: Callable[[int | None], Config]  # with that `train_steps`, or with its own
    deadline: float | None  # by `time.monotonic`. Without one, the config's own steps are trained.
    step_seconds: float  # a guess, until it is measured
    pause_seconds: float  # likewise: to stop, show the model and start again
    report: Callable[[int, Mapping[str, Any]], None]
    show: Callable[[StoredModel], None]
    may_exit: bool

    def _affordable(self, deadline: float) -> int:
        left = deadline - time.monotonic() - self.pause_seconds
        return max(0, int((left - left // self._interval * self.pause_seconds) / self.step_seconds))

    @property
    def _interval(self) -> float:
        return max(_LEAST_STRETCH, _STRETCH_PER_PAUSE * self.pause_seconds)

    def _train(self, config: Config, step: int, seconds: float) -> None:
        started, hold = time.monotonic(), config.cooldown_start - 2 * config.iterations
        left, before_step = (config.train_steps - step) * self.step_seconds, float("inf")
        if self.deadline and (hold - step) * self.step_seconds > 3 * self.pause_seconds:
            seconds, before_step = min(seconds, self.pause_seconds + (hold - step) * self.step_seconds), hold
        elif left < 1.5 * seconds:
            seconds = float("inf")
        stretch = _Stretch(StopRequest(may_exit=self.may_exit), started + seconds, before_step, self.report)
        try:
            trainer.train(config, self.engine, None, stretch.stop, [stretch])
        except Interrupted:
            if not stretch.stop.made:
                raise
        stretch.stop.raise_if_signalled("Stopped, with the last step saved. The same command carries on from there.")
        if measured := deque(stretch.step_seconds[1:], 30):  # the first has the graph's optimisation in it
            self.step_seconds = statistics.mean(measured)

    def finish(self, *, has_more_time: bool = False) -> StoredModel:
        """The last model is not shown."""
        seconds, folder = float(_FIRST_STRETCH), self.config_for(None).model_path
        run = folders.resumable(folder)
        while True:
            steps = self.deadline and steps_for(run, self._affordable(self.deadline), has_more_time=has_more_time)
            config, started, has_more_time = self.config_for(steps or None), time.monotonic(), False
            if run and run.step >= config.train_steps:
                return run
            is_put_off = run and run.config.cooldown_start < run.step <= config.cooldown_start
            first = run.step if run else 0
            if run and is_put_off and run.config.cooldown_start in checkpoints.steps_in(folder):
                first = run.config.cooldown_start
            self._train(config, first, seconds)
            run = folders.resumable(folder)
            assert run
            if run.step >= config.train_steps:
                return run
            self.show(run)
            paused = time.monotonic() - started - (run.step - first) * self.step_seconds
            self.pause_seconds = min(max(0, paused), 1.5 * self.pause_seconds + 1)  # one stall is no forecast
            seconds = self._interval
