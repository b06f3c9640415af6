"""Training: one program, one input pipeline and one copy of the state, from the first step to the last."""

from collections import deque
from collections.abc import Generator
from functools import partial

import jax
import numpy as np

from mesh_dalle.engines import host
from mesh_dalle.engines.interface import Arrays, BatchesFromStep, Job, Loop, Runner, Trainer
from mesh_dalle.engines.xla import step_programs
from mesh_dalle.engines.xla.devices import short_errors
from mesh_dalle.engines.xla.hlo import Variable
from mesh_dalle.engines.xla.program import DeviceArrays, Program
from mesh_dalle.engines.xla.runner import XlaRunner
from mesh_dalle.engines.xla.variables import DeviceVariables
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.steps import metrics

# Steps that stay queued on the devices while the host reads a result. More would only delay a stop.
STEPS_AHEAD = 2


class XlaTrainer(Trainer):
    def __init__(
        self, job: Job, variables: DeviceVariables, batches: BatchesFromStep, init_from: Checkpoint | None
    ) -> None:
        self._job, self._variables, self._batches, self._init_from = job, variables, batches, init_from
        self._input: Generator[Arrays, None, None] | None = None
        self._program: Program | None = None
        self._runner: XlaRunner | None = None

    def _initialise(self, variables: list[Variable]) -> None:
        if source := self._init_from:
            weights = sorted((each for each in variables if source.has_weight(each.name)), key=lambda each: each.name)
            self._variables.put(weights, source.read(source.name_of(each.name) for each in weights))
        fresh = [each for each in variables if each.name not in self._variables.arrays]
        self._variables.put(fresh, (each.first_value() for each in fresh))

    def _start(self, batch: Arrays, step: int) -> Program:
        program = step_programs.compiled_training(self._variables.mesh, self._job, batch, self._variables.processes)
        if step:
            self._variables.restore(program.variables, Checkpoint(self._job.config.model_path, step))
        else:
            self._initialise(program.variables)
        return program

    def train(self, loop: Loop) -> None:
        self._input = self._input or host.read(partial(self._batches, loop.step))
        first_step, queued = loop.step, deque[DeviceArrays]()

        def record_until(left: int) -> None:
            while len(queued) > left:
                loop.record(loop.step + 1, metrics.as_sums(jax.device_get(queued.popleft())))

        with short_errors():
            for step, batch in enumerate(self._input, first_step):
                batch[step_programs.STEP] = np.array(step, np.int32)
                if step == first_step:
                    self._program = program = self._program or self._start(batch, step)
                    loop.begin()
                outputs, self._variables.arrays = program(batch, self._variables.arrays)
                queued.append(outputs)
                pausing = loop.needs_pause(step + 1)
                record_until(0 if pausing else STEPS_AHEAD)
                if pausing and not loop.pause(self._variables):
                    return
            record_until(0)  # the data ran out
            loop.pause(self._variables)

    def runner(self, checkpoint: Checkpoint) -> Runner:
        self._runner = self._runner or XlaRunner(self._job, self._variables, checkpoint)
        self._runner.checkpoint = checkpoint
        return self._runner

    def close(self) -> None:
        self._variables.arrays.clear()
        if self._input:
            self._input.close()
