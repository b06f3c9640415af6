"""A job against the memory at hand, before anything is built."""

import psutil

from mesh_dalle.config import memory, sizes
from mesh_dalle.config.memory import Memory
from mesh_dalle.engines.interface import Engine, Job
from mesh_dalle.runtime.console import say, warn


def _needed(job: Job, engine: Engine) -> Memory:
    """On each accelerator or, for a CPU, in this process."""
    each = memory.memory(job.config, job.plan)
    if engine.device_count:
        return each
    # A CPU's devices may share their copies of a weight, and may run one after another.
    state = max(each.state, sizes.state_bytes(job.config) // engine.processes.count)
    return Memory(state, state + each.least - each.state, each.estimate * job.plan.devices // engine.processes.count)


def _machine_bytes() -> int:
    return psutil.virtual_memory().total + psutil.swap_memory().total


def check(job: Job, engine: Engine) -> None:
    needed = _needed(job, engine)
    if not engine.device_count:
        memory.check_fits(job.config, job.plan, needed, _machine_bytes(), "this machine", can_split=False)
    elif capacity := engine.device_memory():
        memory.check_fits(job.config, job.plan, needed, capacity, "each device")


def is_roomy(job: Job, engine: Engine) -> bool:
    """Whether a step fits with a margin for the estimate's error. A device that does not say is taken to have 8 GiB."""
    capacity = (engine.device_memory() or 2**33) if engine.device_count else psutil.virtual_memory().total
    return _needed(job, engine).estimate <= 0.6 * capacity


def announce(job: Job, engine: Engine) -> None:
    needed, where = _needed(job, engine), " on each device" if engine.device_count else ""
    say(
        f"{sizes.parameters(job.config):,} parameters. A step takes about {needed.estimate / 2**20:,.0f} MiB{where}, "
        f"of which {needed.state / 2**20:,.0f} are the weights and the optimizer's state."
    )
    for warning in job.plan.warnings:
        warn(warning)
