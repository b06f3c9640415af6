"""Runs the model functions through `TPUEstimator`, on every kind of device."""

import math
import tempfile
from collections.abc import Callable, Generator

import numpy as np

from mesh_dalle.compat import estimator, tf
from mesh_dalle.datasets import input_fns
from mesh_dalle.datasets.splits import SplitFiles
from mesh_dalle.training import metrics, model_fns
from mesh_dalle.training.checkpoints import Checkpoint
from mesh_dalle.training.mesh import Job
from mesh_dalle.training.step import Task

Arrays = dict[str, np.ndarray]
Progress = Callable[[int], None]


def make_estimator(
    job: Job, model_fn: model_fns.ModelFn, folder: str, batch_size: int, *, sliced: bool = False
) -> estimator.tpu.TPUEstimator:
    feeds = estimator.tpu.InputPipelineConfig
    tpu_config = estimator.tpu.TPUConfig(
        iterations_per_loop=job.config.iterations,
        num_shards=job.plan.devices,
        num_cores_per_replica=1,  # to the estimator each core is a replica; the mesh splits the model
        per_host_input_for_training=feeds.BROADCAST,
        eval_training_input_configuration=feeds.SLICED if sliced and job.cluster.is_tpu else feeds.PER_HOST_V1,
    )
    run_config = estimator.tpu.RunConfig(
        tpu_config,
        master=job.cluster.master,
        model_dir=folder,
        session_config=job.cluster.session_config(job.plan.devices),
        # The estimator's own saving and logging know nothing of the mesh. `hooks.TrainingLoop` does both.
        **dict.fromkeys(["save_checkpoints_steps", "save_checkpoints_secs", "log_step_count_steps"]),
        save_summary_steps=0,
    )
    sizes = dict.fromkeys(["train_batch_size", "eval_batch_size", "predict_batch_size"], batch_size)
    return estimator.tpu.TPUEstimator(model_fn, config=run_config, use_tpu=job.cluster.is_tpu, **sizes)


class _EachRun(estimator.SessionRunHook):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def after_run(self, run_context: object, run_values: object) -> None:
        self._call()


def evaluation_batches(job: Job, split: SplitFiles, most: int | None) -> int:
    return min(math.ceil(split.records / job.config.eval_batch_size), most or 2**31)


def evaluate(job: Job, checkpoint: Checkpoint, split: SplitFiles, batches: int, advance: Progress) -> metrics.Figures:
    size, layouts = job.config.eval_batch_size, list[metrics.Totals]()
    with tempfile.TemporaryDirectory() as scratch:
        result = make_estimator(job, model_fns.evaluation(job, checkpoint, layouts.append), scratch, size).evaluate(
            lambda params: input_fns.evaluation_batches(job.config, split, size),
            steps=batches,
            hooks=[_EachRun(lambda: advance(batches if job.cluster.is_tpu else 1))],
            checkpoint_path=checkpoint.prefix,
        )
    totals = layouts[0].unpack(result["totals"])
    return metrics.figures(totals) | {"examples": int(totals["examples"].item())}


def predict(
    job: Job, checkpoint: Checkpoint, task: Task, batches: Callable[[], tf.data.Dataset], batch_size: int
) -> Generator[Arrays, None, None]:
    """One result for each batch, all from one compiled program."""
    with tempfile.TemporaryDirectory() as scratch:
        runner = make_estimator(job, model_fns.prediction(job, checkpoint, task), scratch, batch_size)
        yield from runner.predict(
            lambda params: batches(), checkpoint_path=checkpoint.prefix, yield_single_examples=False
        )
