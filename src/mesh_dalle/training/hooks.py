"""What happens between loops of training steps: the log line, the checkpoint, and stopping on request."""

import time
from dataclasses import dataclass

from mesh_dalle.compat import cause_of, estimator, mtf, tf
from mesh_dalle.config.schema import Config, VaeConfig
from mesh_dalle.console import duration, say, warn
from mesh_dalle.errors import Failure
from mesh_dalle.flops import model_flops
from mesh_dalle.training import checkpoints, metrics
from mesh_dalle.training.logs import Logs
from mesh_dalle.training.signals import StopRequest

_ON_SCREEN = ("loss", "text_loss", "image_loss", "codes_used", "perplexity")
_STEPS_TO_WARM_UP = 5


class SessionRestarted(Exception):
    """The estimator lost its workers and went back to a checkpoint, but not to that checkpoint's place in the data."""


@dataclass
class RunState:
    config: Config
    logs: Logs
    stop: StopRequest
    first_step: int
    step: int
    saved_step: int
    collapsed: bool = False


class TrainingLoop(estimator.SessionRunHook):
    """One `session.run` is a single step on a CPU or GPU, and up to `iterations` steps on a TPU."""

    def __init__(self, state: RunState, lowering: mtf.Lowering, totals: metrics.Totals) -> None:
        self._state, self._lowering, self._totals = state, lowering, totals
        self._logged_step, self._seconds, self._sessions = state.step, 0.0, 0

    def begin(self) -> None:
        self._step = tf.train.get_global_step().read_value()
        self._read_totals = self._totals.variable.read_value()
        # Checkpoints hold the master variables, which are stale, and look valid, until this has run.
        self._gather = self._lowering.copy_slices_to_masters()
        floats = [variable for variable in tf.global_variables() if variable.dtype.is_floating]
        checks = []
        for variable in floats:
            with tf.device(variable.device):
                checks.append(tf.reduce_all(tf.is_finite(variable)))
        self._all_finite = tf.reduce_all(checks)
        (self._saver,) = tf.get_collection(tf.GraphKeys.SAVERS)

    def after_create_session(self, session: tf.Session, coord: object) -> None:
        self._sessions += 1
        if self._sessions > 1:
            raise SessionRestarted

    def before_run(self, run_context: estimator.SessionRunContext) -> None:
        self._state.stop.unsaved_work = True
        self._started = time.perf_counter()

    def after_run(self, run_context: estimator.SessionRunContext, run_values: object) -> None:
        state, session = self._state, run_context.session
        before, state.step = state.step, int(session.run(self._step))
        seconds = time.perf_counter() - self._started
        self._seconds += seconds

        def passed(interval: int) -> bool:
            return state.step // interval > before // interval

        if passed(state.config.iterations) or state.step == state.config.train_steps:
            self._log(session)
        elif state.step == state.first_step + _STEPS_TO_WARM_UP:
            self._report(seconds / (state.step - before))  # on a CPU, the first log line may be many minutes away
        if passed(state.config.steps_per_checkpoint):
            self._save(session)
        if state.stop.made:
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        if self._state.saved_step != self._state.step:
            self._save(session)
        self._state.stop.unsaved_work = False

    def _log(self, session: tf.Session) -> None:
        config, step = self._state.config, self._state.step
        steps = step - self._logged_step
        # On a TPU the host calls run in a thread of their own, a little behind the devices.
        while (totals := self._totals.unpack(session.run(self._read_totals)))["steps"] < steps:
            time.sleep(0.005)
        session.run(self._totals.variable.initializer)
        values, seconds = metrics.figures(totals), self._seconds / steps
        rate = model_flops(config) / seconds
        self._state.logs.figures("train", step, values | {"step_seconds": seconds, "model_flops_per_second": rate})
        self._report(seconds, metrics.describe({name: values[name] for name in _ON_SCREEN if name in values}))
        self._logged_step, self._seconds = step, 0.0
        if isinstance(config, VaeConfig):
            self._watch_codes(config, values["codes_used"])

    def _watch_codes(self, config: VaeConfig, used: float) -> None:
        """The loss of a collapsed codebook still falls, so it is easy to miss."""
        before, self._state.collapsed = self._state.collapsed, used < min(config.num_tokens / 16, 32)
        if self._state.collapsed and not before:
            whole_batch = " and no tokens_per_mb_per_replica" if config.tokens_per_mb_per_replica else ""
            warn(
                f"only {used} of {config.num_tokens:,} codes are in use. If that lasts, the pictures will be poor: "
                f"start again with a higher usage_weight{whole_batch}, or without train_gumbel_hard."
            )

    def _report(self, seconds: float, *figures: str) -> None:
        config, step = self._state.config, self._state.step
        speed = f"{seconds:.3g} s/step  {model_flops(config) / seconds / 1e9:,.0f} GFLOP/s"
        left = duration(seconds * (config.train_steps - step))
        say("  ".join([f"step {step:,}/{config.train_steps:,}", *figures, speed, f"{left} left"]))

    def _save(self, session: tf.Session) -> None:
        state, folder = self._state, self._state.config.model_path
        session.run(self._gather)
        if not session.run(self._all_finite):
            raise estimator.NanLossDuringTrainingError
        earlier = checkpoints.steps_in(folder)
        try:
            prefix = checkpoints.Checkpoint(folder, state.step).prefix
            self._saver.save(session, prefix, write_meta_graph=False, write_state=False)
        except (tf.errors.ResourceExhaustedError, tf.errors.UnknownError, tf.errors.PermissionDeniedError) as error:
            raise Failure(
                f"Could not save step {state.step:,} in {folder}: {cause_of(error)}\n"
                f"Free some space or fix the permissions. The same command carries on from step {state.saved_step:,}."
            ) from error
        checkpoints.keep_only(folder, [*earlier, state.step][-state.config.max_checkpoints :])
        state.saved_step = state.step
