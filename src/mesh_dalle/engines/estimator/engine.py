"""The Estimator engine, and its training: a new graph for each stretch, restored from the run's checkpoint."""

import tempfile
from collections.abc import Sequence

from mesh_dalle import storage
from mesh_dalle.config.schema import Config
from mesh_dalle.engines.estimator import model_fns
from mesh_dalle.engines.estimator.cluster import Cluster
from mesh_dalle.engines.estimator.mesh import feeds_slices
from mesh_dalle.engines.estimator.model_fns import make_estimator
from mesh_dalle.engines.estimator.runner import EstimatorRunner
from mesh_dalle.engines.interface import BFLOAT16_GPUS, BatchesFromStep, Engine, Job, Loop, Runner, Trainer
from mesh_dalle.errors import UserError
from mesh_dalle.runs import checkpoints
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runs.folders import FIRST_WEIGHTS
from mesh_dalle.runtime.compat import short_errors


class EstimatorTrainer(Trainer):
    def __init__(self, job: Job, cluster: Cluster, batches: BatchesFromStep, init_from: Checkpoint | None) -> None:
        self._job, self._cluster, self._batches, self._init_from = job, cluster, batches, init_from
        self._runner: Runner | None = None

    def train(self, loop: Loop) -> None:
        self.close()  # the last evaluation's copy of the weights
        job, first_step = self._job, loop.step
        model_fn = model_fns.training(job, self._cluster, loop, self._init_from)
        with short_errors(), tempfile.TemporaryDirectory() as scratch:  # the loop, not the estimator, owns the run
            size = job.config.train_batch_size
            estimator = make_estimator(job, self._cluster, model_fn, scratch, size, sliced=feeds_slices(job))
            estimator.train(lambda params: self._batches(first_step), max_steps=loop.last_step)

    def runner(self, checkpoint: Checkpoint) -> Runner:
        self._runner = EstimatorRunner(self._job, self._cluster, checkpoint)
        return self._runner

    def close(self) -> None:
        if self._runner:
            self._runner.close()


class EstimatorEngine(Engine):
    def __init__(self, cluster: Cluster, gpus: Sequence[int] = ()) -> None:
        self._cluster, self.gpus = cluster, gpus
        self.description = f"{cluster.description}, through Estimator"
        self.device_count, self.device_kind, self.is_tpu = cluster.size, cluster.kind, cluster.is_tpu
        self.has_bfloat16 = cluster.is_tpu or cluster.capability >= BFLOAT16_GPUS

    def job(self, config: Config, *, training: bool = True) -> Job:
        only_for_training = config.dataset.mixed_paths | {"model_path": config.model_path}
        self._cluster.check_can_read(config.data_paths | (only_for_training if training else {}))
        return super().job(config, training=training)

    def trainer(self, job: Job, batches: BatchesFromStep, init_from: Checkpoint | None = None) -> Trainer:
        init_from = init_from and self._within_reach(init_from)
        if init_from and not self._cluster.can_read(init_from.folder):
            staged = Checkpoint(storage.join(job.config.model_path, FIRST_WEIGHTS), 0)
            checkpoints.write(staged, init_from.tensors())
            init_from = staged
        return EstimatorTrainer(job, self._cluster, batches, init_from)

    def runner(self, job: Job, checkpoint: Checkpoint) -> Runner:
        reachable = self._within_reach(checkpoint)
        if not self._cluster.can_read(reachable.folder):
            raise UserError(
                "A pod's workers cannot read this model. `mesh-dalle export` it to gs://, without --portable."
            )
        return EstimatorRunner(job, self._cluster, reachable)

    def device_memory(self) -> int:
        return self._cluster.memory()

    def _within_reach(self, checkpoint: Checkpoint) -> Checkpoint:
        """Workers cannot read a private copy on this machine's disk."""
        return checkpoint.original if checkpoint.original and self._cluster.workers else checkpoint
