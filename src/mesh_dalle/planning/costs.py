"""A step's traffic and time on one device, by arithmetic. It is rough, and serves to rank ways of running one job."""

import math

from mesh_dalle.config import memory, sizes
from mesh_dalle.config.accelerators import Generation, peak_flops
from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.mesh import LARGEST_BFLOAT16_GROUP, MeshPlan
from mesh_dalle.config.networks import describe
from mesh_dalle.config.schema import Config


def optimizer_bytes(config: Config, plan: MeshPlan) -> int:
    """No step can move less: it reads and writes the state, and reads the gradients."""
    return 2 * sizes.state_bytes(config, plan) + 4 * sizes.parameters(config, plan)


def _passes(config: Config) -> int:
    """Over the activations: forward, two for the gradients, and forward again to recompute."""
    return 4 if config.recompute_grad else 3


def first_pass_flops(config: Config, plan: MeshPlan) -> float:
    """What microbatches add to the whole batch's arithmetic: a VAE encodes them all first, to find the codes' usage."""
    examples = config.train_batch_size // plan.ways("batch_dim")
    return 2 * examples * describe(config).first_pass if plan.microbatches(config) > 1 else 0.0


def bytes_moved(config: Config, plan: MeshPlan) -> float:
    """Each pass writes and reads every activation, and reads the weights once for each microbatch."""
    each, examples = memory.activations(config, plan), config.train_batch_size // plan.ways("batch_dim")
    activations = 2 * examples * (_passes(config) * (each.between_blocks + each.inside_blocks) + 3 * each.logits)
    microbatches = plan.microbatches(config)
    weights = 4 * sizes.parameters_read(config, plan) * _passes(config) * microbatches
    weights += 4 * sizes.parameters(config, plan) * 3 * (microbatches - 1)
    return activations + weights + optimizer_bytes(config, plan)


def _activations_sent(config: Config, plan: MeshPlan) -> float:
    """For one example."""
    sent = 0.0
    for network in describe(config).networks:
        for each in network.sums:
            ways = math.prod(plan.ways(dim.name) for dim in each.over)
            width = 2 if config.bf_16 and ways <= LARGEST_BFLOAT16_GROUP else 4
            times = 1 + (each.is_recomputed and config.recompute_grad) if each.is_forward else network.kept
            sent += 2 * (1 - 1 / ways) * times * width * plan.slice_size(each.shape)
    return sent


def bytes_sent(config: Config, plan: MeshPlan) -> float:
    """Around a ring of n devices, each sends 1 - 1/n of a tensor to gather or scatter it, and twice that to sum it."""
    ways, (outside, *blocks) = plan.ways("batch_dim"), sizes.gathered(config, plan)
    trained = (shape for each in describe(config).networks if each.role.trained for shape in each.weights.values())
    whole = sum(4 * plan.slice_size(shape) for shape in trained if plan.stored(shape) == shape)
    split = sum(outside) + sum(each.weights * (1 + config.recompute_grad) + each.gradients for each in blocks)
    weights = (1 - 1 / ways) * (2 * whole + split * plan.microbatches(config))
    activations = _activations_sent(config, plan) * config.train_batch_size / ways
    return weights + activations + sizes.muon_cost(config, plan).bytes_sent


def communication_seconds(config: Config, plan: MeshPlan, device: Generation) -> float:
    return bytes_sent(config, plan) / device.link_gb_per_second / 1e9


def step_seconds(config: Config, plan: MeshPlan, device: Generation) -> float:
    flops = model_flops(config) / plan.devices * _passes(config) / 3 + first_pass_flops(config, plan)
    flops += sizes.muon_cost(config, plan).flops
    return (
        flops / peak_flops(device.kind, bfloat16=config.bf_16)
        + bytes_moved(config, plan) / device.memory_gb_per_second / 1e9
        + communication_seconds(config, plan, device)
    )
