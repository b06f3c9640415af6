"""What the rest of the package asks of an engine, and what an engine asks of the training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mesh_dalle.config.loading import replace
from mesh_dalle.config.mesh import MeshPlan, choose_mesh
from mesh_dalle.config.schema import NO_PATH, Config
from mesh_dalle.errors import Failure, UserError
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runtime.compat import short_errors, tf
from mesh_dalle.runtime.processes import ALONE
from mesh_dalle.steps.graphs import Task
from mesh_dalle.steps.metrics import Sums

Arrays = dict[str, np.ndarray]
Progress = Callable[[int], None]
# Functions, because a dataset belongs to the graph that it is made in, and the engine makes that graph.
Batches = Callable[[], tf.data.Dataset]
BatchesFromStep = Callable[[int], tf.data.Dataset]

ON_THE_CPU = "the CPU (neither --tpu nor --gpu_ids is given)"
BFLOAT16_GPUS = 8  # the first compute capability with it
_HARDWARE_KEYS = ("predict_batch_size", "bf_16", "mesh_shape", "layout")


@dataclass(frozen=True)
class Job:
    config: Config
    plan: MeshPlan
    own_parts: tuple[int, ...] | None = None  # of a batch, as the mesh splits it, that this host's devices take
    longest_caption: int | None = None  # of the training data, in tokens, once that is known

    def own_rows(self, batch_size: int) -> list[int] | None:
        """None stands for all."""
        size = batch_size // self.plan.ways("batch_dim")
        return [part * size + row for part in self.own_parts or () for row in range(size)] or None


class SessionLost(Failure):
    """The engine lost its workers or its data, and with them the steps since the last checkpoint."""


class TrainingState(Protocol):
    """The weights and the optimizer's state, while the devices are idle."""

    def is_finite(self) -> bool: ...

    def save(self, checkpoint: Checkpoint) -> None: ...

    def copied(self) -> Callable[[Checkpoint], None] | None:
        """What saves a copy of it on the host, from another thread, or None if there can be no copy."""


class Loop(Protocol):
    """An engine calls `begin`, then runs steps and reports them to `record`, until `pause` returns False."""

    step: int  # the last that was recorded
    last_step: int  # of this stretch of training, which ends at an evaluation or with the run

    def begin(self) -> None: ...

    def record(self, step: int, sums: Sums) -> None:
        """The sums of the steps since the last call, up to `step`. The devices may be further on."""

    def needs_pause(self, step: int) -> bool:
        """If so, the engine starts nothing after `step`, records all up to it, and calls `pause`."""

    def pause(self, state: TrainingState) -> bool:
        """Whether to go on."""


class Runner(ABC):
    """Evaluates and predicts with one model's weights. Its programs are built on first use."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._batch_sizes: dict[Task, int] = {}
        self.small_batch = 0  # if it is set, each task keeps a program for so few rows beside one for a full batch

    @abstractmethod
    def evaluate(self, batches: Batches, count: int, advance: Progress) -> Sums:
        """Over the first `count` batches, which hold this host's own rows."""

    @abstractmethod
    def predict_batches(self, task: Task, batches: Batches, batch_size: int) -> Generator[Arrays, None, None]:
        """One result for each batch. A batch's `RECORD` comes back with its result, if the devices take strings."""

    @abstractmethod
    def _predict_rows(self, task: Task, features: Arrays, rows: np.ndarray) -> Iterator[Arrays]:
        """One result for each batch of `rows`, which is [batches, batch size]."""

    @abstractmethod
    def close(self) -> None:
        """Frees the programs and the weights. A later call loads them again."""

    def _batch_size(self, task: Task, count: int) -> int:
        """Only a larger batch than any before needs another program."""
        whole, most = self.job.plan.whole_batch, self.job.config.predict_batch_size
        if self.small_batch:
            return whole(min(self.small_batch, most) if count <= self.small_batch else most)
        self._batch_sizes[task] = max(whole(min(count, most)), self._batch_sizes.get(task, 0))
        return self._batch_sizes[task]

    def predict_in_parts(self, task: Task, features: Arrays) -> Iterator[Arrays]:
        """For arrays of any length."""
        count = len(next(iter(features.values())))
        size = self._batch_size(task, count)
        rows = np.minimum(np.arange(math.ceil(count / size) * size), count - 1).reshape(-1, size)  # the last repeats
        with short_errors():
            for number, result in enumerate(self._predict_rows(task, features, rows)):
                yield {name: x[: count - number * size] for name, x in result.items()}

    def predict(self, task: Task, features: Arrays) -> Arrays:
        parts = list(self.predict_in_parts(task, features))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        """A VAE's uint8 pictures, from grids of codes."""
        return self.predict("decode", {"tokens": tokens})["image"].astype(np.uint8)

    def reconstruct(self, images: np.ndarray) -> np.ndarray:
        return self.predict("reconstruct", {"image": images})["image"].astype(np.uint8)


class Trainer(ABC):
    @abstractmethod
    def train(self, loop: Loop) -> None:
        """One stretch, from `loop.step`, which the run's folder has a checkpoint of unless it is 0."""

    @abstractmethod
    def runner(self, checkpoint: Checkpoint) -> Runner:
        """Between stretches, for the checkpoint that the last one ended with. The trainer closes it."""

    @abstractmethod
    def close(self) -> None: ...


class Engine(ABC):
    """A way to run steps, with the devices that it runs them on."""

    description: str
    device_count: int | None  # None on the CPU, which is divided into as many devices as a mesh asks for
    device_kind: str  # as the driver names it, or "" if it does not
    is_tpu: bool
    has_bfloat16 = False  # in its matrix units
    gpus: Sequence[int] = ()  # by CUDA's numbers
    processes = ALONE

    @abstractmethod
    def trainer(self, job: Job, batches: BatchesFromStep, init_from: Checkpoint | None = None) -> Trainer: ...

    @abstractmethod
    def runner(self, job: Job, checkpoint: Checkpoint) -> Runner: ...

    @abstractmethod
    def device_memory(self) -> int:
        """The bytes that an accelerator offers, or 0 if that is not known."""

    def alone(self) -> "Engine":
        """This host's devices, for work that it does without the others. Every host must ask."""
        return self

    def job(self, config: Config, *, training: bool = True) -> Job:
        return Job(config, choose_mesh(config, self.device_count, training=training))

    def job_for_stored(self, config: Config, changes: Mapping[str, Any] = {}, also: Sequence[str] = ()) -> Job:
        """For using a trained model. The mesh and precision that it was trained with suited other hardware."""
        allowed = list(config.values_of([*_HARDWARE_KEYS, *also]))
        if fixed := sorted(changes.keys() - allowed):
            raise UserError(f"{', '.join(fixed)} cannot be set for a trained model. These can: {', '.join(allowed)}.")
        unread: dict[str, Any] = dict.fromkeys(config.data_paths.keys() - {*also}, NO_PATH) | {"dataset.mix": {}}
        plain = {
            "mesh_shape": None,
            "layout": None,
            "split_weights": False,
            "bf_16": config.bf_16 and self.has_bfloat16,
        }
        config = replace(replace(config, plain | unread), changes)
        job = self.job(config, training=False)
        config = replace(config, {"eval_batch_size": job.plan.whole_batch(config.eval_batch_size)})
        return Job(config, job.plan, job.own_parts)
