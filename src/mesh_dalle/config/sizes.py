"""How large a model's weights and its optimizer's state are, from its config alone."""

import math
from collections import Counter
from typing import NamedTuple

from mesh_dalle.config import muon
from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.config.networks import describe
from mesh_dalle.config.networks.layers import Layers, Shape, elements
from mesh_dalle.config.schema import Config

_SMALLEST_FACTORED_SIDE = 32


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Of every trained or frozen weight, by its name in a checkpoint. An export lacks those that only training uses."""
    return {name: shape for network in describe(config).networks for name, shape in network.shapes().items()}


def _weights(config: Config) -> list[Shape]:
    return [shape for network in describe(config).networks for shape in network.weights.values()]


def _size(shapes: list[Shape], plan: MeshPlan | None) -> int:
    return sum(map(plan.slice_size if plan else elements, shapes))


def parameters(config: Config, plan: MeshPlan | None = None) -> int:
    """In all or, with a plan, on one device."""
    return _size([plan.stored(shape) if plan else shape for shape in _weights(config)], plan)


def parameters_read(config: Config, plan: MeshPlan) -> int:
    """By one device in a pass, which with `split_weights` is more than it holds."""
    return _size(_weights(config), plan)


class Gathered(NamedTuple):
    """The bytes of some of the weights that `split_weights` divides, as one device uses them."""

    weights: int
    gradients: int


def gathered(config: Config, plan: MeshPlan) -> list[Gathered]:
    """For the weights outside the blocks, and then for each block."""

    def of(weights: list[tuple[Layers, str]]) -> Gathered:
        split = [(net, x, plan.slice_size(net.weights[x])) for net, x in weights]
        split = [(net, x, size) for net, x, size in split if plan.stored(net.weights[x]) != net.weights[x]]
        return Gathered(
            sum(size * (2 if config.bf_16 and x in net.matrices else 4) for net, x, size in split),
            sum(4 * size for net, _, size in split if net.role.trained),
        )

    own, *others = describe(config).networks
    inside = {name for block in own.block_weights for name in block}
    outside = [(net, name) for net in (own, *others) for name in net.weights if name not in inside]
    return [of(outside), *(of([(own, name) for name in block]) for block in own.block_weights)]


def parameters_by_split(config: Config, plan: MeshPlan) -> dict[str, int]:
    counts = Counter[str]()
    for shape in map(plan.stored, _weights(config)):
        axes = sorted(plan.rules[name] for name, _ in shape if plan.ways(name) > 1)
        counts[f"split over {' and '.join(axes)}" if axes else "whole on every device"] += elements(shape)
    return dict(+counts)


def factored_dims(weight: Shape) -> Shape:
    """The two dimensions along which Adafactor averages a weight's second moment, or none if it keeps all of it."""
    largest = sorted(weight, key=lambda dim: -dim.size)[:2]
    return largest if len(largest) == 2 and largest[1].size >= _SMALLEST_FACTORED_SIDE else []


def _optimizer_state(config: Config, weight: Shape, is_matrix: bool, plan: MeshPlan | None) -> list[Shape]:
    if config.optimizer != "adafactor":
        moments = 1 if is_matrix and config.optimizer == "muon" else 2
        return moments * [plan.over_data(weight) if plan and config.split_optimizer_state else weight]
    factors: list[Shape] = [[dim for dim in weight if dim != over] for over in factored_dims(weight)]
    return (factors or [weight]) + ([weight] if config.beta_1 else [])


class MuonCost(NamedTuple):
    """Of a step, on one device."""

    flops: int = 0
    bytes_held: int = 0
    bytes_sent: int = 0


def muon_cost(config: Config, plan: MeshPlan) -> MuonCost:
    networks = [each for each in describe(config).networks if each.role.trained and config.optimizer == "muon"]
    matrices = [(each.weights[name], row_dims) for each in networks for name, row_dims in each.matrices.items()]
    if config.split_optimizer_state or config.split_weights:
        matrices = [(plan.over_data(shape), row_dims) for shape, row_dims in matrices]
    sizes, axes = (
        list(plan.axes.values()),
        {x: list(plan.axes).index(y) for x, y in plan.rules.items() if plan.ways(x) > 1},
    )
    flops = held = sent = 0
    for form, members in muon.by_form(matrices, axes).items():
        shares = muon.shares(len(members), sizes)
        own = math.ceil(len(members) / math.prod(shares))
        whole = 4 * own * form.rows * form.columns
        slices = whole * math.prod(shares) // math.prod(sizes[axis] for axis, _ in form.splits)
        flops, held = flops + own * form.flops, held + 2 * max(whole, slices)
        for axis, (size, share) in enumerate(zip(sizes, shares, strict=True)):  # there and back
            before = slices
            slices = slices * (size if axis in dict(form.splits) else 1) // share
            sent += max(before, slices) * (size - 1) // size * ((axis in dict(form.splits)) + (share > 1))
    return MuonCost(flops, held, sent)


def state_bytes(config: Config, plan: MeshPlan | None = None) -> int:
    """The weights, the optimizer's state and the moving average: in all or, with a plan, on one device."""
    kept: list[Shape] = []
    for network in describe(config).networks:
        for name, shape in network.weights.items():
            kept.append(weight := plan.stored(shape) if plan else shape)
            if network.role.trained:
                kept += _optimizer_state(config, weight, name in network.matrices, plan)
            if network.role.averaged and config.ema_decay:
                kept.append(weight)
    return 4 * _size(kept, plan)
