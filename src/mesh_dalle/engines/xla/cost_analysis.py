"""What a compiler says of a training step, with none of its devices at hand. Figures are for one device."""

import os
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from mesh_dalle.config.accelerators import Accelerator
from mesh_dalle.config.networks import describe
from mesh_dalle.config.schema import Config
from mesh_dalle.engines.interface import Job
from mesh_dalle.engines.xla import devices, step_programs
from mesh_dalle.engines.xla.engine import keep_tensorflow_on_the_cpu, mesh_of

# For any of the TPU_ settings that is missing, libtpu would ask the cloud's metadata server.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # it only compiles, so a trainer may hold this machine's TPU meanwhile
}
_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Account(NamedTuple):
    """A loop's body is counted once. A program that does not fit has a refusal, and no counts."""

    memory_bytes: int
    flops: float | None = None
    bytes_moved: float | None = None
    refusal: str = ""


def example_of(config: Config) -> dict[str, np.ndarray]:
    inputs = {name: np.zeros([1, *shape], dtype) for name, (shape, dtype) in describe(config).inputs.items()}
    return inputs | {step_programs.STEP: np.zeros([], np.int32)}


def count_flops(job: Job) -> float:
    """XLA's count of the step as it is lowered, which no back end has yet rewritten."""
    keep_tensorflow_on_the_cpu()
    mesh = jax.sharding.AbstractMesh(tuple(job.plan.axes.values()), tuple(job.plan.axes))
    program = step_programs.training(mesh, job, example_of(job.config))
    return program.function.trace(*program.arguments).lower(lowering_platforms=("cpu",)).cost_analysis()["flops"]


def tpu_devices(accelerator: Accelerator) -> list[jax.Device]:
    """Stand-ins that libtpu can compile for."""
    os.environ.update(_OFFLINE)
    whole_chips = {"chip_config_name": "megacore"} if accelerator.generation.name in ("v4", "v5p") else {}
    with devices.short_errors():
        topology = topologies.get_topology_desc(accelerator.topology, "tpu", **whole_chips)
    return list(topology.devices)[: accelerator.devices]


def compile_for(job: Job, chosen: list[jax.Device]) -> Account:
    keep_tensorflow_on_the_cpu()
    mesh = mesh_of(job.plan, chosen, is_whole=len(chosen) >= 4)  # the smallest topology is a board of four
    with devices.short_errors():
        try:
            compiled = step_programs.compiled_training(mesh, job, example_of(job.config), None).compiled
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            used = re.search(r"(?:Used |temporaries \()([\d.]+)([BKMGT])", str(error))
            return Account(int(float(used[1]) * _UNITS[used[2]]) if used else 0, refusal=str(error).split("\n")[0])
    memory, cost = compiled.memory_analysis(), compiled.cost_analysis()
    assert memory and cost
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    total = held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return Account(total, cost["flops"], cost["bytes accessed"])
