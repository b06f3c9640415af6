"""Runs a trained model on NumPy arrays of any length."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mesh_dalle.compat import estimator, tf
from mesh_dalle.training import estimators, model_fns
from mesh_dalle.training.checkpoints import Checkpoint
from mesh_dalle.training.estimators import Arrays, Progress
from mesh_dalle.training.mesh import Job
from mesh_dalle.training.step import Task


class _Loaded(NamedTuple):
    session: tf.Session
    batch_size: int
    inputs: dict[str, tf.Tensor]
    outputs: dict[str, tf.Tensor]


class Predictor:
    """Off a TPU, each task's graph is built by its first call and kept. Only a larger batch builds it again."""

    def __init__(self, job: Job, checkpoint: Checkpoint) -> None:
        self.job, self._checkpoint = job, checkpoint
        self._loaded: dict[Task, _Loaded] = {}

    def _load(self, task: Task, features: Mapping[str, np.ndarray], batch_size: int) -> _Loaded:
        cluster = self.job.cluster
        with tf.Graph().as_default():
            tf.train.create_global_step()
            inputs = {name: tf.placeholder(x.dtype, [batch_size, *x.shape[1:]]) for name, x in features.items()}
            spec = model_fns.prediction(self.job, self._checkpoint, task)(inputs, estimator.ModeKeys.PREDICT, {})
            saver = spec.scaffold_fn().saver
            (restore_hook,) = spec.prediction_hooks
            restore_hook.begin()
            session = tf.Session(cluster.master, config=cluster.session_config(self.job.plan.devices))
            saver.restore(session, self._checkpoint.prefix)
            restore_hook.after_create_session(session, None)
        return _Loaded(session, batch_size, inputs, spec.predictions)

    def _batches(self, task: Task, features: Mapping[str, np.ndarray], count: int) -> Iterator[Arrays]:
        size = self.job.plan.whole_batch(min(count, self.job.config.predict_batch_size))
        if not self.job.cluster.is_tpu:
            if task not in self._loaded or self._loaded[task].batch_size < size:
                self._loaded[task] = self._load(task, features, size)
            session, size, inputs, outputs = self._loaded[task]
        rows = np.minimum(np.arange(math.ceil(count / size) * size), count - 1).reshape(-1, size)  # the last repeats
        if self.job.cluster.is_tpu:
            batches = {name: x[rows] for name, x in features.items()}
            feed = lambda: tf.data.Dataset.from_tensor_slices(batches)  # noqa: E731
            yield from estimators.predict(self.job, self._checkpoint, task, feed, size)
        else:
            yield from (session.run(outputs, {inputs[name]: x[part] for name, x in features.items()}) for part in rows)

    def __call__(self, task: Task, features: Mapping[str, np.ndarray], advance: Progress = lambda _: None) -> Arrays:
        count = left = len(next(iter(features.values())))
        results = []
        for result in self._batches(task, features, count):
            done = min(left, len(next(iter(result.values()))))
            advance(done)
            left -= done
            results.append(result)
        return {name: np.concatenate([result[name] for result in results])[:count] for name in results[0]}

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].session.close()
