"""Trains either model to `train_steps`, from wherever its run has got to."""

from collections.abc import Callable
from contextlib import closing, suppress

from mesh_dalle import storage
from mesh_dalle.compat import estimator
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.config.schema import Config
from mesh_dalle.console import say, warn
from mesh_dalle.datasets import input_fns
from mesh_dalle.datasets.splits import SplitFiles, Splits
from mesh_dalle.errors import Failure, Interrupted
from mesh_dalle.training import checkpoints, drawing, estimators, metrics, model_fns, runs, token_cache
from mesh_dalle.training.checkpoints import Checkpoint
from mesh_dalle.training.cluster import Cluster
from mesh_dalle.training.hooks import RunState, SessionRestarted, TrainingLoop
from mesh_dalle.training.inputs import check_visible, find_inputs
from mesh_dalle.training.logs import Logs
from mesh_dalle.training.mesh import Job, feeds_slices
from mesh_dalle.training.signals import StopRequest, stop_requests
from mesh_dalle.training.stored import Info, StoredModel, checkpoint_folder

_MAX_RESTARTS = 5


def _train_until(last_step: int, job: Job, state: RunState, split: SplitFiles, init_from: Checkpoint | None) -> None:
    config, first_step = job.config, state.step
    model_fn = model_fns.training(job, lambda *made: [TrainingLoop(state, *made)], None if first_step else init_from)
    sliced = feeds_slices(config, job.plan)
    runner = estimators.make_estimator(job, model_fn, config.model_path, config.train_batch_size, sliced=sliced)
    try:
        runner.train(lambda params: input_fns.training_batches(config, split, first_step), max_steps=last_step)
    except estimator.NanLossDuringTrainingError:
        kept = f"The checkpoint of step {state.saved_step:,} is sound" if state.saved_step else "Nothing was saved"
        raise Failure(
            f"Training diverged after step {state.step:,}: the loss or a gradient is not finite. {kept}. "
            "Lower lr or raise warmup_steps; for a transformer, z_loss and qk_norm help too."
        ) from None
    if state.stop.made and state.step < config.train_steps:
        raise Interrupted(f"Stopped, with step {state.step:,} saved. The same command carries on from there.")
    if state.step < last_step:
        raise Failure(f"The training data ran out at step {state.step:,}. Check that {split.folder} is unchanged.")


def _evaluate(model: StoredModel, job: Job, split: SplitFiles, logs: Logs) -> None:
    if job.config.predict_steps:
        name = "samples" if model.info.vae_fingerprint else "reconstructions"
        logs.picture(name, model.step, drawing.progress_sheet(model, job, split))
    values: metrics.Figures = {}
    if job.config.eval_steps:
        batches = estimators.evaluation_batches(job, split, job.config.eval_steps)
        values = estimators.evaluate(job, model.checkpoint, split, batches, lambda _: None)
        say(f"step {model.step:,}, on the {split.name} split:  {metrics.describe(values)}")
    logs.figures("eval", model.step, {"split": split.name, **values})


def _run(job: Job, info: Info, data: Splits, step: int, init_from: Checkpoint | None, stop: StopRequest) -> int:
    config = job.config
    checkpoints.keep_only(config.model_path, [kept for kept in checkpoints.steps_in(config.model_path) if kept <= step])
    evaluates = bool(config.eval_steps or config.predict_steps)
    interval = config.steps_per_eval if evaluates else config.train_steps
    with closing(Logs(config.model_path, step)) as logs:
        state = RunState(config, logs, stop, first_step=step, step=step, saved_step=step)
        while True:
            due = state.step % interval == 0 or state.step == config.train_steps
            if evaluates and due and logs.last_step["eval"] < state.step and not stop.made:
                _evaluate(StoredModel(config.model_path, info, config, state.step), job, data.for_evaluation, logs)
            if state.step >= config.train_steps:
                return state.step
            last_step = min((state.step // interval + 1) * interval, config.train_steps)
            _train_until(last_step, job, state, data.train, init_from)


def train(config: Config, cluster: Cluster, confirm_new: Callable[[str], None] | None = None) -> StoredModel:
    """With `confirm_new`, a run that is in the way is deleted, unless that call raises."""
    folder = checkpoint_folder(config.model_path)
    choose_mesh(config, cluster.size)
    check_visible(cluster, {"model_path": folder})
    if not runs.own_info(folder):
        inputs = find_inputs(config, cluster, None)  # a mistake in a first attempt leaves no folder behind
        storage.make_folder(folder)
    else:
        inputs = None
    taken = f"Another trainer is running in {folder}. Stop it, or choose another model_path."
    with storage.locked(folder, taken), stop_requests() as stop:
        resumed = None if confirm_new else runs.resumable(folder)
        inputs = inputs if inputs and not resumed else find_inputs(config, cluster, resumed)
        job = Job(inputs.config, choose_mesh(inputs.config, cluster.size), cluster)
        for warning in job.plan.warnings:
            warn(warning)
        if resumed:
            runs.check_resume(inputs, resumed)
            if resumed.step < config.train_steps:
                say(f"Resuming {folder} from step {resumed.step}.")
            else:
                say(f"{folder} has had its {config.train_steps:,} steps. Raise train_steps to go on, or pass --new.")
        elif confirm_new and runs.own_info(folder):
            runs.check_deletable(inputs)
            confirm_new(folder)
            runs.clear(folder)
        info = runs.write(inputs, resumed)

        data = token_cache.cached_tokens(inputs, cluster) if inputs.vae else inputs.splits
        mesh = f"mesh {job.plan.shape}, layout {job.plan.layout or 'none'}"
        say(f"{data.train.records:,} training images, on {cluster.description}; {mesh}.")
        init_from = inputs.init_from.checkpoint if inputs.init_from else None
        step = resumed.step if resumed else 0
        for _ in range(_MAX_RESTARTS):
            with suppress(SessionRestarted):
                return StoredModel(folder, info, job.config, _run(job, info, data, step, init_from, stop))
            step = checkpoints.newest_whole(folder) or 0
            warn(f"the workers restarted; carrying on from step {step:,}.")
        raise Failure(f"The workers restarted {_MAX_RESTARTS} times. The same command carries on from step {step:,}.")
