"""The three kinds of program, each from its step's graph. `example` gives the shapes of a batch."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax

from mesh_dalle.engines.interface import Job
from mesh_dalle.engines.xla import fused_attention
from mesh_dalle.engines.xla.program import AnyMesh, Program
from mesh_dalle.engines.xla.splicing import Splice
from mesh_dalle.errors import Interrupted
from mesh_dalle.runtime.console import say, warn
from mesh_dalle.runtime.processes import ALONE, Processes
from mesh_dalle.steps import graphs
from mesh_dalle.steps.placement import Features, Lowered, Placement

STEP = "step"  # in a training or evaluation batch: the step's number, an int32


def _without_step(features: Features) -> Features:
    return {name: x for name, x in features.items() if name != STEP}


def _whole(example: Mapping[str, Any], rows: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of a batch, of which a host may see only its own rows."""
    return {name: jax.ShapeDtypeStruct((rows, *x.shape[1:]) if x.ndim else (), x.dtype) for name, x in example.items()}


def training(
    mesh: AnyMesh, job: Job, example: Mapping[str, Any], attention: fused_attention.Kernel | None = None
) -> Program:
    def build(placement: Placement, features: Features) -> Lowered:
        microbatches = job.plan.microbatches(job.config)
        return graphs.training_step(
            job.config, placement, microbatches, _without_step(features), features[STEP], job.longest_caption
        )

    return Program(
        mesh, job.plan, build, _whole(example, job.config.train_batch_size), Splice(attention) if attention else None
    )


def compiled_training(
    mesh: jax.sharding.Mesh, job: Job, example: Mapping[str, Any], processes: Processes | None
) -> Program:
    """With fused attention where that works on every host. Without `processes`, the devices only compile."""

    def works(attempt: Callable[[], object]) -> bool:
        problem = None
        try:
            attempt()
        except Interrupted:
            raise
        except Exception as error:  # JAX, Pallas and the compilers each have their own
            problem = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        if problem := next(filter(None, (processes or ALONE).gather(problem)), None):
            warn(f"fused attention does not work here, so training uses plain attention, which is slower. {problem}")
        return not problem

    if kernel := fused_attention.kernel_for(mesh.devices.flat[0].platform, job.config):
        fused = cache(lambda: training(mesh, job, example, kernel))
        is_sound = not processes or works(lambda: fused_attention.check(kernel, job.config, mesh.local_devices[0]))
        if is_sound and works(lambda: fused().compiled):
            say("Attention is fused.")
            return fused()
    (plain := training(mesh, job, example)).compiled  # noqa: B018
    return plain


def evaluation(mesh: jax.sharding.Mesh, job: Job, example: Mapping[str, Any]) -> Program:
    def build(placement: Placement, features: Features) -> Lowered:
        return graphs.evaluation_step(job.config, placement, _without_step(features), features[STEP])

    return Program(mesh, job.plan, build, _whole(example, job.config.eval_batch_size))


def prediction(mesh: AnyMesh, job: Job, task: graphs.Task, example: Mapping[str, Any]) -> Program:
    def build(placement: Placement, features: Features) -> Lowered:
        return graphs.prediction_step(job.config, placement, task, features, next(iter(example.values())).shape[0])

    return Program(mesh, job.plan, build, example)
