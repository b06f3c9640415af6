"""Evaluation and prediction from a checkpoint. Off a TPU, a prediction's graph and session are kept between calls."""

import tempfile
from collections.abc import Generator, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from mesh_dalle.config.loading import replace
from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.datasets.input_fns import RECORD
from mesh_dalle.engines.estimator import model_fns
from mesh_dalle.engines.estimator.cluster import Cluster
from mesh_dalle.engines.estimator.hooks import OneSessionHook, ProgressHook
from mesh_dalle.engines.estimator.model_fns import make_estimator
from mesh_dalle.engines.interface import Arrays, Batches, Job, Progress, Runner
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runtime.compat import estimator, short_errors, tf
from mesh_dalle.steps.graphs import Task
from mesh_dalle.steps.metrics import Sums


class _Loaded(NamedTuple):
    session: tf.Session
    batch_size: int
    inputs: dict[str, tf.Tensor]
    outputs: dict[str, tf.Tensor]


def _without_records(batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """A TPU is fed no strings."""
    return {name: x for name, x in batch.items() if name != RECORD}


class EstimatorRunner(Runner):
    def __init__(self, job: Job, cluster: Cluster, checkpoint: Checkpoint) -> None:
        super().__init__(job)
        self._cluster, self._checkpoint = cluster, checkpoint
        self._loaded: dict[tuple[Task, bool], _Loaded] = {}

    def evaluate(self, batches: Batches, count: int, advance: Progress) -> Sums:
        model_fn = model_fns.evaluation(self.job, self._cluster, self._checkpoint)
        with short_errors(), tempfile.TemporaryDirectory() as scratch:
            runner = make_estimator(self.job, self._cluster, model_fn, scratch, self.job.config.eval_batch_size)
            hooks = [ProgressHook(advance, count if self._cluster.is_tpu else 1)]
            result = runner.evaluate(lambda params: batches(), count, hooks, self._checkpoint.prefix)
        return model_fns.sums_in(result)

    def predict_batches(self, task: Task, batches: Batches, batch_size: int) -> Generator[Arrays, None, None]:
        def fed(params: object) -> tf.data.Dataset:
            return batches().map(_without_records) if self._cluster.is_tpu else batches()

        model_fn = model_fns.prediction(self.job, self._cluster, self._checkpoint, task)
        with short_errors(), tempfile.TemporaryDirectory() as scratch:
            yield from make_estimator(self.job, self._cluster, model_fn, scratch, batch_size).predict(
                fed,
                hooks=[OneSessionHook()],
                checkpoint_path=self._checkpoint.prefix,
                yield_single_examples=False,
            )

    def _load(self, task: Task, features: Arrays, batch_size: int) -> _Loaded:
        job, cluster = self.job, self._cluster
        if task == "decode" and (cluster.is_tpu or cluster.workers):
            job, cluster = Job(replace(job.config, {"bf_16": False}), MeshPlan({"data": 1}, {})), Cluster()
        with tf.Graph().as_default(), tf.device(cluster.home_device):
            tf.train.create_global_step()
            inputs = {name: tf.placeholder(x.dtype, [batch_size, *x.shape[1:]]) for name, x in features.items()}
            model_fn = model_fns.prediction(job, cluster, self._checkpoint, task)
            spec = model_fn(inputs, estimator.ModeKeys.PREDICT, {})
            saver = spec.scaffold_fn().saver
            (restore_hook,) = spec.prediction_hooks
            restore_hook.begin()
            session = tf.Session(cluster.master, config=cluster.session_config(job.plan.devices))
            saver.restore(session, self._checkpoint.prefix)
            restore_hook.after_create_session(session, None)
        return _Loaded(session, batch_size, inputs, spec.predictions)

    def _predict_rows(self, task: Task, features: Arrays, rows: np.ndarray) -> Iterator[Arrays]:
        size = rows.shape[1]
        if self._cluster.is_tpu and task != "decode":  # a TPU compiles again for every call, so the host decodes
            batches = partial(tf.data.Dataset.from_tensor_slices, {name: x[rows] for name, x in features.items()})
            return self.predict_batches(task, batches, size)
        key = task, size < self.job.config.predict_batch_size and self.small_batch > 0
        if key not in self._loaded or self._loaded[key].batch_size != size:
            self._loaded[key] = self._load(task, features, size)
        session, _, inputs, outputs = self._loaded[key]
        return (session.run(outputs, {inputs[name]: x[part] for name, x in features.items()}) for part in rows)

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].session.close()
