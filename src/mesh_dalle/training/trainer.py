"""Trains either model to `train_steps`, from wherever its run has got to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial

from mesh_dalle import storage
from mesh_dalle.config.schema import Config
from mesh_dalle.config.trackers import check_installed
from mesh_dalle.datasets import damage, input_fns
from mesh_dalle.datasets.splits import Splits, describe_evaluation
from mesh_dalle.engines import host
from mesh_dalle.engines.interface import Engine, Job, SessionLost, Trainer
from mesh_dalle.errors import Failure, UserError
from mesh_dalle.runs import best, checkpoints, export_folder, folders, history, tracking
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runs.claims import Claim
from mesh_dalle.runs.info import checkpoint_folder
from mesh_dalle.runs.logs import LogListener, Logs, UnwrittenLogs
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.console import say, warn
from mesh_dalle.training import assessment, capacity, cooldown, run_setup, token_cache
from mesh_dalle.training.inputs import find_inputs
from mesh_dalle.training.inputs.common import Inputs
from mesh_dalle.training.loop import TrainingLoop, TrialStep
from mesh_dalle.training.signals import StopRequest, stop_requests

_MAX_RESTARTS = 5


def _rewind(run: StoredModel, claim: Claim) -> None:
    """Clears away what lies after the run's step."""
    claim.check()
    checkpoints.set_aside_after(run.folder, run.step)
    history.rewind(run.folder, run.step)
    best.forget_if_after(run.folder, run.step)
    older = [step for step in checkpoints.steps_in(run.folder) if step < run.step]
    checkpoints.keep_only(run.folder, [*older, run.step] if run.step else [])


@dataclass
class _Training:
    inputs: Inputs
    job: Job
    engine: Engine
    stop: StopRequest
    _data: Splits | None = None
    _has_stepped: bool = False  # since the last start

    def data(self, damaged: damage.DamagedShard | None = None) -> Splits:
        """What the steps read. For a transformer that is the token cache, which this makes or mends."""
        if self._data is None or damaged:
            config = self.job.config
            read = assessment.examples_read(config, config.eval_steps, sheet=config.predict_steps > 0)
            self._data = self.inputs.for_steps(self.engine, read, damaged)
        return self._data

    @cached_property
    def first_weights(self) -> Checkpoint | None:
        return self.inputs.first_weights()

    def _job_for_data(self) -> Job:
        return replace(self.job, longest_caption=token_cache.longest_caption(self.data().for_training))

    def _trainer(self, step: int) -> closing[Trainer]:
        config = self.job.config
        rows = self.job.own_rows(config.train_batch_size)
        batches = partial(input_fns.training_batches, config, self.data(), rows=rows)
        return closing(self.engine.trainer(self._job_for_data(), batches, None if step else self.first_weights))

    def _suspects(self, step: int) -> Iterator[str]:
        """For a bad record: the shards that were being read, then those of evaluations, then the rest."""
        data = self.data()
        for window in host.read(partial(input_fns.files_read_at, self.job.config, data, step)):
            yield from (path.decode() for path in window["paths"])
        yield from (file.path for split in (data.for_evaluation, *data.for_training) for file in split.files)

    def try_a_step(self) -> None:
        """Finds what would stop step 1, such as too little memory, and writes nothing."""
        try:
            with damage.named(partial(self._suspects, 0)), self._trainer(0) as trainer:
                trainer.train(TrialStep())
        except damage.DamagedShard as shard:
            self.data(shard)
            self.try_a_step()

    def _carry_on(self, run: StoredModel, claim: Claim, listeners: Sequence[LogListener]) -> StoredModel:
        processes = self.engine.processes
        processes.from_first(partial(_rewind, run, claim))
        logs = Logs(run.folder, run.step, claim.check, listeners) if processes.is_first else UnwrittenLogs()
        sheets = self.inputs.sheets(run, self.engine, self.data().for_evaluation, self.inputs.splits.for_evaluation)
        with closing(logs), closing(sheets), self._trainer(run.step) as trainer:
            loop = TrainingLoop(run, self._job_for_data(), self.engine, self.data(), logs, claim, self.stop)
            try:
                with damage.named(lambda: self._suspects(loop.step)):
                    return loop.run(trainer, sheets)
            finally:
                self._has_stepped = loop.step > run.step

    def finish(self, run: StoredModel, claim: Claim, listeners: Sequence[LogListener]) -> StoredModel:
        restarts, hopeless = 0, False
        while True:
            try:
                return self._carry_on(run, claim, listeners)
            except damage.DamagedShard as shard:
                self.data(shard)
                reason = f"{shard.path} was damaged"
            except SessionLost as lost:
                reason, restarts = str(lost).rstrip("."), restarts + 1
                hopeless = restarts == _MAX_RESTARTS or (restarts > 1 and not self._has_stepped)
            run = replace(run, step=checkpoints.newest_whole(run.folder) or 0)
            if hopeless:
                raise Failure(f"{reason}, {restarts} times. The same command carries on from step {run.step:,}.")
            warn(f"{reason}; carrying on from step {run.step:,}.")


def _announce(inputs: Inputs, resumed: StoredModel) -> None:
    run_setup.check_optimizer_state(inputs, resumed)
    if resumed.step < (steps := inputs.config.train_steps):
        run_setup.warn_of_changes(inputs, resumed)
        say(f"Resuming {resumed.folder} from step {resumed.step}.")
    else:
        say(f"{resumed.folder} has had its {steps:,} steps, and keeps its settings. Raise train_steps to go on.")


def _checked_inputs(config: Config, engine: Engine, resumed: StoredModel | None) -> Inputs:
    inputs = find_inputs(config, engine.processes, resumed)
    for source in inputs.sources:
        export_folder.check_outside(source.folder, inputs.config.model_path)
    capacity.check(engine.job(inputs.config), engine)
    if inputs.config.eval_steps:
        describe_evaluation(inputs.config.dataset, inputs.splits)
    return inputs


def train(
    config: Config,
    engine: Engine,
    confirm_new: Callable[[str], None] | None = None,
    stop: StopRequest | None = None,
    listeners: Sequence[LogListener] = (),
    check_devices: Callable[[str], object] | None = None,
) -> StoredModel:
    """With `confirm_new`, a run that is in the way is deleted, unless that call raises or the new one cannot start.

    `check_devices` is called before a new run's first step, with a folder that it may use.
    """
    folder, processes = checkpoint_folder(config.model_path), engine.processes
    if config.architecture.get("vqgan"):
        raise UserError("An imported VQGAN cannot be trained here. Name its folder as a transformer's vae_model.")
    processes.check_same(config.flat() | {"--new": bool(confirm_new)})
    if processes.is_first:
        check_installed(config.trackers)
    engine.job(config)  # refuses a mesh that does not fit the devices, and paths that they cannot read
    inputs = None
    if not processes.from_first(lambda: bool(folders.own_info(folder))):
        inputs = _checked_inputs(config, engine, None)  # a mistake in a first attempt leaves no folder behind
        processes.from_first(partial(storage.make_folder, folder))
    with ExitStack() as held:
        if processes.is_first:
            taken = f"Another trainer is running in {folder}. Stop it, or choose another model_path."
            held.enter_context(storage.locked(folder, taken))
        stop = held.enter_context(stop_requests(stop))
        steps_seen = processes.from_first(partial(checkpoints.steps_in, folder))
        latest = None if confirm_new else folders.resumable(folder, processes)
        resumed = latest and cooldown.before_it(latest, config, steps_seen)
        inputs = inputs if inputs and not resumed else _checked_inputs(config, engine, resumed)
        for source in {split.folder for split in inputs.splits.present if split.manifest}:
            held.enter_context(storage.in_use(source, f"{source} is being built again. Wait for that.", shared=True))
        training = _Training(inputs, engine.job(inputs.config), engine, stop)
        capacity.announce(training.job, engine)
        replacing = confirm_new and processes.from_first(lambda: bool(folders.own_info(folder)))
        if resumed:
            _announce(inputs, resumed)
        elif confirm_new and replacing:
            run_setup.check_deletable(inputs)
            processes.from_first(partial(confirm_new, folder))
            say("Trying one step of the new run before the old one is deleted.")
            training.try_a_step()
            if check_devices:
                check_devices(folder)

        claim = Claim(folder)
        processes.from_first(claim.make)  # only now, so that a mistaken command does not stop a trainer that is well
        if replacing:
            processes.from_first(partial(folders.clear, folder))
        elif processes.from_first(partial(checkpoints.steps_in, folder)) != steps_seen:  # that trainer has saved since
            resumed = inputs.resumed = folders.resumable(folder, processes)
        elif latest and resumed and resumed.step < latest.step:
            processes.from_first(partial(cooldown.keep_cooled, latest, resumed.step))
        info = run_setup.prepare_folder(inputs, config.derived_keys or None, processes)
        if check_devices and not resumed and not replacing:
            check_devices(folder)
        mesh = f"mesh {training.job.plan.shape}, layout {training.job.plan.layout or 'none'}"
        counts = " + ".join(f"{split.records:,}" for split in training.data().for_training)
        say(f"{counts} training images, on {engine.description}; {mesh}.")
        processes.from_first(partial(inputs.note_data, training.data()))
        run = StoredModel.of(folder, info, inputs.config, resumed.step if resumed else 0)
        tracked = resumed if resumed and resumed.step >= config.train_steps else run  # settings that train no step
        trackers = held.enter_context(tracking.trackers_of(tracked)) if processes.is_first else []
        return training.finish(run, claim, [*listeners, *trackers])
