"""The mesh of devices, and which of the model's dimensions are split across it."""

import math
import re
from dataclasses import dataclass

from mesh_dalle.config.networks import describe
from mesh_dalle.config.networks.layers import Description, Dimension, Shape, elements
from mesh_dalle.config.schema import Config
from mesh_dalle.errors import UserError

MAX_DEVICES = 8192
_MODEL_DIMENSIONS = ("heads", "intermediate_expanded", "vocab_dim")
DIMENSIONS = ("batch_dim", *_MODEL_DIMENSIONS, "embed_dim")
# Weights, gradients and Adam's two moments may take half of the 16 GiB of a v3 device.
_PARAMETERS_PER_DEVICE = 2**33 // 16
LARGEST_BFLOAT16_GROUP = 8  # of devices, as on Mesh-TensorFlow's own TPU mesh: longer sums are taken in float32


@dataclass(frozen=True)
class MeshPlan:
    axes: dict[str, int]
    rules: dict[str, str]  # a dimension's name -> the axis that splits it
    splits_weights: bool = False

    @property
    def devices(self) -> int:
        return math.prod(self.axes.values())

    @property
    def shape(self) -> str:
        return ",".join(f"{axis}:{size}" for axis, size in self.axes.items())

    @property
    def layout(self) -> str:
        return ",".join(f"{dimension}:{axis}" for dimension, axis in self.rules.items())

    def ways(self, dimension: str) -> int:
        """Into how many parts a dimension is split."""
        return self.axes[self.rules[dimension]] if dimension in self.rules else 1

    def slice_size(self, shape: Shape) -> int:
        """The elements of a tensor that one device holds."""
        return math.prod(size // self.ways(name) for name, size in shape)

    def over_data(self, shape: Shape) -> Shape:
        """Gives a free dimension the batch's name, and so its mesh axis, if there is one that divides."""
        ways, names = self.ways("batch_dim"), [dim.name for dim in shape]
        free = [dim for dim in shape if dim.name not in self.rules and dim.size % ways == 0]
        if ways == 1 or "batch_dim" in names or not free:
            return shape
        return [Dimension("batch_dim", dim.size) if dim == free[0] else dim for dim in shape]

    def stored(self, weight: Shape) -> Shape:
        """Gains and biases are too small to be worth gathering."""
        return self.over_data(weight) if self.splits_weights and len(weight) > 1 else weight

    def whole_batch(self, wanted: int) -> int:
        """`wanted`, rounded up to what the mesh can split."""
        return math.ceil(wanted / self.ways("batch_dim")) * self.ways("batch_dim")

    @property
    def warnings(self) -> list[str]:
        unused = [axis for axis, size in self.axes.items() if size > 1 and axis not in self.rules.values()]
        if not unused:
            return []
        wasted = self.devices - self.devices // math.prod(self.axes[axis] for axis in unused)
        return [
            f"no layout rule for this model uses the mesh axis {' or '.join(unused)}, so {wasted} of {self.devices} "
            "devices are wasted repeating the others' work. Remove mesh_shape and layout to have them chosen."
        ]

    def microbatches(self, config: Config) -> int:
        """Of a training batch."""
        return microbatches_of(config.train_batch_size // self.ways("batch_dim"), config)


def microbatches_of(examples: int, config: Config) -> int:
    """The fewest equal parts of a device's examples that are within `tokens_per_mb_per_replica`, or one example."""
    if config.tokens_per_mb_per_replica is None:
        return 1
    most = min(examples, max(1, config.tokens_per_mb_per_replica // config.sequence_length))
    return examples // next(size for size in range(most, 0, -1) if examples % size == 0)


def _pairs(key: str, text: str, value: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in filter(str.strip, re.split("[,;]", text)):
        match = re.fullmatch(rf"\s*(\w+)\s*:\s*({value})\s*", item, re.ASCII)
        if not match or match[1] in pairs:
            raise UserError(f'{key}: {item.strip()!r} is malformed or repeated. Write it like "{example}".')
        pairs[match[1]] = match[2]
    return pairs


def _divides(ways: int, sizes: dict[str, int]) -> bool:
    return all(size % ways == 0 for size in sizes.values())


def _default_axes(model: Description, devices: int, sizes: dict[str, dict[str, int]], split: bool) -> dict[str, int]:
    """Data parallelism moves the least between devices, so split the model only as far as its size or batch needs."""
    parameters, common = sum(map(elements, model.networks[0].weights.values())), math.gcd(devices, model.heads)
    possible = [n for n in range(1, common + 1) if common % n == 0 and _divides(devices // n, sizes["batch_dim"])]
    ways = next((n for n in possible if split or parameters / n <= _PARAMETERS_PER_DEVICE), max(possible, default=1))
    return {"data": devices} if ways == 1 else {"data": devices // ways, "model": ways}


def _default_rules(axes: dict[str, int], sizes: dict[str, dict[str, int]]) -> dict[str, str]:
    data = next((axis for axis in ("data", "batch", *axes) if axis in axes and axis != "model"), None)
    model = next((axis for axis in ("model", *axes) if axis in axes and axis != data), None)
    rules = {"batch_dim": data} if data else {}
    if model:
        rules |= dict.fromkeys(_MODEL_DIMENSIONS, model)
        if not _divides(axes[model], sizes.get("vocab_dim", {})):
            del rules["vocab_dim"]
    return rules


def _check_rules(plan: MeshPlan, sizes: dict[str, dict[str, int]]) -> None:
    for dimension, axis in plan.rules.items():
        sharing = [other for other in plan.rules if other != dimension and plan.rules[other] == axis]
        if sharing and dimension in ("batch_dim", "embed_dim"):
            raise UserError(f"layout: {dimension} and {sharing[0]} meet in one tensor, so they need separate axes.")
        for key, size in sizes[dimension].items():
            if size % plan.axes[axis]:
                raise UserError(
                    f"{key} is {size}, which does not divide among the {plan.axes[axis]} devices of the mesh axis "
                    f"{axis!r}. Make it a multiple of {plan.axes[axis]}, or change mesh_shape or layout."
                )


def choose_mesh(config: Config, devices: int | None, *, training: bool = True) -> MeshPlan:
    """The config's mesh, with what it leaves out chosen for `devices`. None stands for CPUs, as many as it asks for.

    Outside training a batch is padded to fit the mesh, so its size is not checked.
    """
    batches = {"train_batch_size": config.train_batch_size, "eval_batch_size": config.eval_batch_size}
    model = describe(config)
    sizes = {"batch_dim": batches if training else {}} | model.splits
    typed_axes = _pairs("mesh_shape", config.mesh_shape or "", r"[1-9]\d{0,8}", "data:16,model:2")
    typed_rules = _pairs("layout", config.layout or "", r"\w+", "batch_dim:data,heads:model")
    for dimension in typed_rules.keys() - DIMENSIONS:
        raise UserError(f"layout: there is no dimension {dimension!r}. Choose from {', '.join(DIMENSIONS)}.")

    axes = {axis: int(size) for axis, size in typed_axes.items()}
    axes = axes or _default_axes(model, devices or 1, sizes, config.split_weights)
    rules = {x: axis for x, axis in (typed_rules or _default_rules(axes, sizes)).items() if x in sizes and axis in axes}
    plan = MeshPlan(axes, rules, config.split_weights)
    if plan.devices > MAX_DEVICES:
        raise UserError(f"mesh_shape {plan.shape} has {plan.devices:,} devices; the limit is {MAX_DEVICES:,}.")
    if devices is not None and plan.devices != devices:
        raise UserError(
            f"mesh_shape {plan.shape} takes {plan.devices} devices, but there are {devices}. "
            "Change it, or pass --set mesh_shape=null to have one chosen."
        )
    _check_rules(plan, sizes)
    return plan
