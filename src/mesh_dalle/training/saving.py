"""A run's saves. Where the engine can copy its state to the host, a thread writes that while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from contextvars import copy_context

from mesh_dalle.datasets import damage
from mesh_dalle.datasets.splits import Splits
from mesh_dalle.engines.interface import TrainingState
from mesh_dalle.errors import Damaged, Failure, Interrupted
from mesh_dalle.runs import best, checkpoints
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runs.claims import Claim, TakenOver
from mesh_dalle.runs.logs import Logs
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.console import warn
from mesh_dalle.runtime.processes import Processes
from mesh_dalle.training import run_setup

_PATIENCE = 600  # seconds


class Saves:
    """One at a time."""

    def __init__(self, run: StoredModel, data: Splits, logs: Logs, claim: Claim, processes: Processes) -> None:
        self._run, self._data, self._logs, self._claim, self._processes = run, data, logs, claim, processes
        self.begun = self._whole = run.step
        self.under_way: Future[None] | None = None

    @property
    def kept(self) -> str:
        return f"The checkpoint of step {self._whole:,} is sound" if self._whole else "Nothing was saved"

    @property
    def has_failed(self) -> bool:
        return bool(self.under_way and self.under_way.done() and self.under_way.exception())

    def begin(self, state: TrainingState, step: int, *, goes_on: bool) -> None:
        self.finish()
        self.begun = step
        if goes_on and (write := state.copied()):
            thread = ThreadPoolExecutor(1)
            self.under_way = thread.submit(copy_context().run, self._save, write, step, self._processes.aside)
            thread.shutdown(wait=False)
        else:
            self._save(state.save, step, self._processes)

    def finish(self) -> None:
        """Raises what went wrong in the thread."""
        if self.under_way:
            error, self.under_way = self.under_way.exception(), None
            if error:
                raise error

    def finish_if_possible(self) -> None:
        """After an error. The save may wait for a host whose own has failed, and which is waiting for this one."""
        if self.under_way and not wait([self.under_way], _PATIENCE if self._processes.count > 1 else None).done:
            self.under_way = None
        self.finish()

    def _save(self, write: Callable[[Checkpoint], None], step: int, processes: Processes) -> None:
        folder = self._run.folder
        self._logs.flush()  # first, so that a checkpoint is never ahead of its log
        processes.from_first(self._check_data)
        try:
            processes.from_first(self._claim.check)
            with run_setup.recording(self._run, processes) if self._whole == self._run.step else nullcontext():
                write(Checkpoint(folder, step))
        except (Interrupted, TakenOver):
            raise
        except (OSError, Failure) as error:
            raise Failure(
                f"Could not save step {step:,} in {folder}: {error}\n"
                "Free some space or memory, fix the permissions or wait out the outage. "
                f"{self.kept}, and the same command carries on."
            ) from error
        self._whole = step
        processes.from_first(self.drop_old)

    def drop_old(self) -> None:
        config, folder = self._run.config, self._run.folder
        try:
            self._claim.check()
            older = [step for step in checkpoints.steps_in(folder) if step < self._whole]
            newest, kept = [*older, self._whole][-config.max_checkpoints :], best.read(folder)
            favourites = {config.cooldown_start, *(kept.steps if kept else ())} & {*older}
            checkpoints.keep_only(folder, sorted({*newest, *favourites}))
        except (OSError, Damaged) as error:
            warn(f"step {self._whole:,} is saved, but older checkpoints could not be deleted: {error}")

    def _check_data(self) -> None:
        try:
            changed = next(filter(damage.has_changed, self._data.for_training), None)
        except OSError as error:
            warn(f"could not check that the data is unchanged: {error}")
            return
        if changed:
            raise Failure(
                f"The data in {changed.folder} was replaced during training, so the latest steps are not "
                f"saved. {self.kept}. The same command carries on with the new data."
            )
