"""Lets the estimator, which insists on owning control, call the training loop."""

import time

from mesh_dalle.engines.estimator.savers import Saver
from mesh_dalle.engines.estimator.totals import Totals
from mesh_dalle.engines.interface import Loop, Progress, SessionLost
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runtime.compat import estimator, mtf, tf

HOST_CALL_SECONDS = 300


class OneSessionHook(estimator.SessionRunHook):
    """After an outage the estimator opens another session, which reads the data from its start again in silence."""

    _sessions = 0

    def after_create_session(self, session: tf.Session, coord: object) -> None:
        self._sessions += 1
        if self._sessions > 1:
            raise SessionLost("TensorFlow lost its session: a worker restarted, or the data was out of reach.")


class LoopHook(estimator.SessionRunHook):
    """One `session.run` is a single step on a CPU or GPU, and up to `iterations` steps on a TPU."""

    def __init__(self, loop: Loop, lowering: mtf.Lowering, totals: Totals) -> None:
        self._loop, self._lowering, self._totals = loop, lowering, totals
        self._session: tf.Session = None
        self._going_on = True

    def make_saver(self) -> Saver:
        self._saver = Saver()
        return self._saver

    def begin(self) -> None:
        self._step = tf.train.get_global_step().read_value()
        self._read_totals = self._totals.variable.read_value()
        # Checkpoints hold the master variables, which are stale, and look valid, until this has run.
        self._gather = self._lowering.copy_slices_to_masters()
        checks = []
        for variable in (variable for variable in tf.global_variables() if variable.dtype.is_floating):
            with tf.device(variable.device):
                checks.append(tf.reduce_all(tf.is_finite(variable)))
        self._all_finite = tf.reduce_all(checks)

    def after_create_session(self, session: tf.Session, coord: object) -> None:
        self._session = session
        self._loop.begin()

    def after_run(self, run_context: estimator.SessionRunContext, run_values: object) -> None:
        step, vector = self._session.run([self._step, self._read_totals])
        # On a TPU the host calls run in a thread of their own, a little behind the devices.
        deadline = time.monotonic() + HOST_CALL_SECONDS
        while (sums := self._totals.unpack(vector)).pop("steps") < step - self._loop.step:
            if time.monotonic() > deadline:
                raise SessionLost(f"The figures of step {step:,} did not reach the host in {HOST_CALL_SECONDS} s.")
            time.sleep(0.005)
            vector = self._session.run(self._read_totals)
        self._session.run(self._totals.variable.initializer)
        self._loop.record(int(step), sums)
        if self._loop.needs_pause(int(step)):
            self._pause()
        if not self._going_on:
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        if self._going_on:  # the data ran out
            self._pause()

    def _pause(self) -> None:
        self._session.run(self._gather)
        self._going_on = self._loop.pause(self)

    def is_finite(self) -> bool:
        return bool(self._session.run(self._all_finite))

    def save(self, checkpoint: Checkpoint) -> None:
        self._saver.save(self._session, checkpoint.prefix)

    def copied(self) -> None:
        """The session's own workers write, and the next stretch reads what they wrote."""


class ProgressHook(estimator.SessionRunHook):
    def __init__(self, advance: Progress, batches_per_run: int) -> None:
        self._advance, self._batches_per_run = advance, batches_per_run

    def after_run(self, run_context: object, run_values: object) -> None:
        self._advance(self._batches_per_run)
