"""A step's memory, FLOPs and traffic from the best source at hand: libtpu, else the local compiler and arithmetic."""

import importlib.util
from typing import NamedTuple

from mesh_dalle.config import memory
from mesh_dalle.config.accelerators import Accelerator
from mesh_dalle.config.loading import replace
from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.config.schema import Config
from mesh_dalle.planning import costs
from mesh_dalle.runtime import stack
from mesh_dalle.runtime.console import say


class Measures(NamedTuple):
    fits: bool
    memory_bytes: int
    estimates: list[str]
    compiler: str | None = None
    flops: float | None = None
    bytes_moved: float | None = None


def has_libtpu() -> bool:
    return stack.IS_CURRENT and importlib.util.find_spec("libtpu") is not None


def _local_flops(config: Config, plan: MeshPlan, longest_caption: int | None) -> float:
    from mesh_dalle.engines.interface import Job
    from mesh_dalle.engines.xla import cost_analysis

    say("Lowering the training step. A large model takes minutes.")
    # A compiler counts a loop's body once. The whole batch at a time, with whole weights, has no loop or first pass.
    whole = replace(config, {"tokens_per_mb_per_replica": None}), MeshPlan(plan.axes, plan.rules)
    return cost_analysis.count_flops(Job(*whole, None, longest_caption)) + costs.first_pass_flops(config, plan)


def _from_libtpu(config: Config, plan: MeshPlan, accelerator: Accelerator, longest_caption: int | None) -> Measures:
    from mesh_dalle.engines.interface import Job
    from mesh_dalle.engines.xla import cost_analysis

    say(f"Compiling the training step for a {accelerator.name}. A large model takes minutes.")
    account = cost_analysis.compile_for(
        Job(config, plan, None, longest_caption), cost_analysis.tpu_devices(accelerator)
    )
    if account.refusal or not account.bytes_moved:
        say(f"The compiler says: {account.refusal}")
        return Measures(False, max(account.memory_bytes, memory.memory(config, plan).least), [], "TPU")
    fits, microbatches = account.memory_bytes <= accelerator.generation.memory_bytes, plan.microbatches(config)
    if microbatches == 1 and not plan.splits_weights:
        return Measures(fits, account.memory_bytes, [], "TPU", account.flops, account.bytes_moved)
    once = min(account.bytes_moved, costs.optimizer_bytes(config, plan))
    moved = (
        costs.bytes_moved(config, plan) if plan.splits_weights else once + microbatches * (account.bytes_moved - once)
    )
    return Measures(
        fits, account.memory_bytes, ["bytes_moved"], "TPU", _local_flops(config, plan, longest_caption), moved
    )


def measure(config: Config, plan: MeshPlan, accelerator: Accelerator, longest_caption: int | None) -> Measures:
    needed, capacity = memory.memory(config, plan), accelerator.generation.memory_bytes
    if needed.least > capacity:
        return Measures(False, needed.estimate, ["memory_bytes"])
    if accelerator.generation.is_tpu and has_libtpu():
        return _from_libtpu(config, plan, accelerator, longest_caption)
    estimated = Measures(needed.estimate <= capacity, needed.estimate, ["fits", "memory_bytes", "bytes_moved"])
    estimated = estimated._replace(bytes_moved=costs.bytes_moved(config, plan))
    if not stack.IS_CURRENT:
        say(f"No compiler is asked: that needs {stack.CURRENT}.")
        return estimated
    return estimated._replace(compiler="local", flops=_local_flops(config, plan, longest_caption))
