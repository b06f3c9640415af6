"""`plan --fit`: the fastest mesh, microbatches, recomputation and split of the weights that fit, by the estimates."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mesh_dalle.config import memory
from mesh_dalle.config.accelerators import Accelerator
from mesh_dalle.config.loading import replace
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.config.networks import describe
from mesh_dalle.config.schema import Config
from mesh_dalle.errors import UserError
from mesh_dalle.planning import costs

SHARE_OF_MEMORY = 0.75  # the rest is room for the estimate's error
_GPUS_IN_A_HOST = 8
_WORTH_SPLITTING = 1.15  # the estimate leaves out the latency of its many gathers, and slower sheets of samples

Changes = dict[str, Any]


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _candidates(config: Config, devices: int) -> Iterator[Changes]:
    for model in _divisors(math.gcd(devices, describe(config).heads)):
        data = devices // model
        if config.train_batch_size % data:
            continue
        mesh: Changes = {"mesh_shape": f"data:{data},model:{model}" if model > 1 else f"data:{data}", "layout": None}
        mesh |= {"eval_batch_size": math.ceil(config.eval_batch_size / data) * data}
        *parts, _ = _divisors(config.train_batch_size // data)
        batches = [{"tokens_per_mb_per_replica": None}, *(memory.in_microbatches(config, each) for each in parts)]
        for batch, recompute, split in itertools.product(batches, (False, True), (False, True)[:data]):
            yield mesh | batch | {"recompute_grad": recompute, "split_weights": split}


def fastest_that_fits(config: Config, accelerator: Accelerator) -> Changes:
    """The keys to change. If nothing fits, those that come nearest."""
    device, ranked = accelerator.generation, []
    for changes in _candidates(config, accelerator.devices):
        changed = replace(config, changes)
        plan = choose_mesh(changed, accelerator.devices)
        excess = max(0, memory.memory(changed, plan).estimate - SHARE_OF_MEMORY * device.memory_bytes)
        # The time's estimate takes every link to be as fast as those within a host.
        gathers_often = plan.splits_weights and plan.microbatches(changed) > 1 and plan.devices > _GPUS_IN_A_HOST
        spans_hosts = not device.is_tpu and (_GPUS_IN_A_HOST % plan.ways("heads") > 0 or gathers_often)
        seconds = costs.step_seconds(changed, plan, device) * (_WORTH_SPLITTING if plan.splits_weights else 1)
        ranked.append(((excess, spans_hosts, seconds), changes))
    if not ranked:
        raise UserError(
            f"train_batch_size does not divide among the {accelerator.devices} devices of a "
            f"{accelerator.name} on any mesh. Make it a multiple of {accelerator.devices}."
        )
    _, best = min(ranked, key=lambda candidate: candidate[0])
    given = config.flat()
    with suppress(UserError):  # the mesh that the config gets as it is, if any
        given["mesh_shape"] = choose_mesh(config, accelerator.devices).shape
    return {key: value for key, value in best.items() if given[key] != value}
