"""The one training loop: when a run logs, saves, evaluates and stops. An engine runs the steps, and calls it."""

import math
from dataclasses import replace

from mesh_dalle.datasets.splits import SplitFiles, Splits
from mesh_dalle.engines.interface import Engine, Job, Trainer, TrainingState
from mesh_dalle.errors import Failure, Interrupted
from mesh_dalle.runs import best
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runs.claims import Claim
from mesh_dalle.runs.logs import Logs
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.console import heartbeat, say
from mesh_dalle.steps import metrics
from mesh_dalle.training import assessment
from mesh_dalle.training.reporting import Reporter
from mesh_dalle.training.saving import Saves
from mesh_dalle.training.signals import StopRequest


class TrainingLoop:
    """`engines.interface.Loop` describes the methods that an engine calls."""

    def __init__(
        self,
        run: StoredModel,
        job: Job,
        engine: Engine,
        data: Splits,
        logs: Logs,
        claim: Claim,
        stop: StopRequest,
    ) -> None:
        self._run, self._config = run, job.config
        self._data, self._logs, self._claim, self._stop = data, logs, claim, stop
        self._reporter = Reporter(job, engine.device_kind, logs, run.step)
        self._processes, self._saves = engine.processes, Saves(run, data, logs, claim, engine.processes)
        self.step = self.last_step = run.step
        self._halting = False  # as all hosts have agreed

    def run(self, trainer: Trainer, sheets: assessment.Sheets) -> StoredModel:
        """To `train_steps`, in stretches that each end with a checkpoint and its evaluation."""
        try:
            return self._run_stretches(trainer, sheets)
        except BaseException:
            self._saves.finish_if_possible()
            raise

    def _run_stretches(self, trainer: Trainer, sheets: assessment.Sheets) -> StoredModel:
        config = self._config
        evaluates = bool(config.eval_steps or config.predict_steps)
        interval = config.steps_per_eval if evaluates else config.train_steps
        while True:
            saved = replace(self._run, step=self.step)
            due = self.step % interval == 0 or self.step == config.train_steps
            if evaluates and due and not self._is_evaluated() and not self._processes.any(self._stop.made):
                self._evaluate(trainer, saved.checkpoint, sheets)
                self._check_logs()
            if self.step >= config.train_steps:
                return saved
            self._check_stop()
            ends = (self.step // interval + 1) * interval, config.cooldown_start, config.train_steps
            self._train_until(min(end for end in ends if end > self.step), trainer)

    def _is_evaluated(self) -> bool:
        return self._processes.from_first(lambda: self._logs.last_evaluation >= self.step)

    def _train_until(self, last_step: int, trainer: Trainer) -> None:
        self.last_step = last_step
        try:
            trainer.train(self)
        finally:
            self._stop.unsaved_work = False
        if self._saves.begun != self.step:
            raise Failure(f"Training ended at step {self.step:,} without saving it. {self._kept()}.")
        if not self._saves.under_way:  # which sends them
            self._check_logs()
        self._check_stop()
        if self.step < last_step:
            folder = self._data.train.folder
            raise Failure(f"The training data ran out at step {self.step:,}. Check that {folder} is unchanged.")

    def _check_stop(self) -> None:
        if self._processes.any(self._stop.made) and self.step < self._config.train_steps:
            self._saves.finish()
            raise Interrupted(f"Stopped, with step {self.step:,} saved. The same command carries on from there.")

    def _evaluate(self, trainer: Trainer, checkpoint: Checkpoint, sheets: assessment.Sheets) -> None:
        config, split, runner = self._config, self._data.for_evaluation, trainer.runner(checkpoint)
        if config.predict_steps:
            self._logs.picture(sheets.name, self.step, sheets.draw(runner))
        values: metrics.Metrics = {}
        if config.eval_steps:
            values = assessment.measure(runner, split, assessment.batch_count(config, split, config.eval_steps))
            say(f"step {self.step:,}, on the {split.name} split:  {metrics.describe(values)}")
        # Before the log, whose line says that nothing of this is left to do.
        if (metric := config.keep_best) and self.step:
            self._saves.finish()  # or a kill could leave a record of a checkpoint that never was
            self._processes.from_first(lambda: self._keep_if_best(metric, values, split))
        self._logs.metrics("eval", self.step, {"split": split.name, **values})
        self._reporter.watch_evaluations(self._logs.evaluations)

    def _keep_if_best(self, metric: str, values: metrics.Metrics, split: SplitFiles) -> None:
        self._claim.check()
        candidate = best.Best(
            figure=metric,
            value=values[metric],
            step=self.step,
            data_fingerprint=split.fingerprint,
            conditions=self._config.values_of(self._config.MEASURED_WITH) | {"examples": values.get("examples")},
        )
        if best.offer(self._run.folder, candidate, higher_is_better=self._config.METRICS[metric]):
            say(f"That is the best {metric} so far, so {Checkpoint(self._run.folder, self.step).prefix} is kept.")
            self._saves.drop_old()

    def begin(self) -> None:
        self._stop.unsaved_work = True
        self._reporter.restart_clock()

    def record(self, step: int, sums: metrics.Sums) -> None:
        if not all(math.isfinite(sums[name].item()) for name in ("loss", "gradient_norm")):
            raise self._diverged()
        before, self.step = self.step, step
        heartbeat()
        self._reporter.add(before, step, sums)

    def _must_halt(self) -> bool:
        return self._stop.made or self._logs.failure is not None or self._saves.has_failed

    def needs_pause(self, step: int) -> bool:
        self._halting |= self._processes.any_lately(self._must_halt())
        interval = self._config.steps_per_checkpoint
        return step // interval > self._saves.begun // interval or step >= self.last_step or self._halting

    def pause(self, state: TrainingState) -> bool:
        self._halting |= self._processes.any(self._must_halt())
        if self.step > self._saves.begun:
            if not state.is_finite():
                raise self._diverged()
            self._saves.begin(state, self.step, goes_on=self.step < self._config.train_steps and not self._halting)
        self._halting |= self._processes.any(self._must_halt())
        if self._halting:
            self._saves.finish()
        self._reporter.restart_clock()
        return self.step < self.last_step and not self._halting

    def _check_logs(self) -> None:
        self._logs.flush()
        if self._logs.failure:
            raise Failure(f"{self._logs.failure}\n{self._kept()}.")

    def _kept(self) -> str:
        self._saves.finish_if_possible()
        return self._saves.kept

    def _diverged(self) -> Failure:
        return Failure(
            f"Training diverged after step {self.step:,}: the loss or a gradient is not finite. {self._kept()}. "
            "Lower lr or raise warmup_steps; for a transformer, z_loss and qk_norm help too."
        )


class TrialStep:
    """A loop of one step that keeps nothing."""

    step, last_step = 0, 1

    def begin(self) -> None:
        pass

    def record(self, step: int, sums: metrics.Sums) -> None:
        self.step = step

    def needs_pause(self, step: int) -> bool:
        return True

    def pause(self, state: TrainingState) -> bool:
        return False
