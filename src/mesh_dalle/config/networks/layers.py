"""The layers that networks are made of. Here they work on shapes alone, and tally weights and arithmetic.

`models/ops/network.py` overrides each operation with the real one, so the code that is sized is the code that runs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from mesh_dalle.config.extent import Extent


class Role(Enum):
    """Whose a weight is, and so what is done with it."""

    # The first part of its name, whether it is trained, and whether using the model needs it.
    VAE = "vae", True, True
    DALLE = "dalle", True, True
    TEXT_ENCODER = "text_encoder", False, True
    PERCEPTUAL = "perceptual", False, False
    DISCRIMINATOR = "discriminator", True, False

    def __init__(self, scope: str, trained: bool, exported: bool) -> None:
        self.scope, self.trained, self.exported = scope, trained, exported
        self.averaged = trained and exported


class Dimension(NamedTuple):
    name: str  # which a layout may split it by
    size: int


Shape = Sequence[Dimension]
Tensor = Any  # a `Shaped` here, and a Mesh-TensorFlow tensor in a model
ONE_EXAMPLE = Dimension("example", 1)


@dataclass(frozen=True)
class Shaped:
    """A tensor without values. Element-wise arithmetic keeps its shape."""

    shape: Shape

    def __add__(self, other: object) -> "Shaped":
        return self

    __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __add__


class Sum(NamedTuple):
    """A result that crosses the mesh, if a layout splits what it is summed over."""

    shape: Shape
    over: Shape
    is_forward: bool
    is_recomputed: bool = False  # under `recompute_grad`


def elements(shape: Shape) -> int:
    return math.prod(dim.size for dim in shape)


def image_dims(batch: Dimension, size: Extent, channels: int) -> Shape:
    return [batch, Dimension("height", size.height), Dimension("width", size.width), Dimension("channels", channels)]


def size_of(images: Tensor) -> Extent:
    return Extent(images.shape[1].size, images.shape[2].size)


def one_image(size: Extent, channels: int) -> Shaped:
    return Shaped(image_dims(ONE_EXAMPLE, size, channels))


class Layers:
    def __init__(self, role: Role, passes: int = 3, kept: int = 1) -> None:
        """A training step does the work of `passes` forward passes, and keeps the results of `kept` for gradients."""
        self.role, self.passes, self.kept = role, passes, kept
        self.weights: dict[str, Shape] = {}  # by their names in a checkpoint
        self.matrices: dict[str, int] = {}  # see `weight`
        self.multiplies = 0.0  # in one forward pass
        self.results: list[list[Shape]] = []  # of the products, by block. One outside any block is a block by itself.
        self.block_weights: list[list[str]] = []
        self.sums: list[Sum] = []

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(dim.size for dim in shape) for name, shape in self.weights.items()}

    def product(self, shape: Shape, fan_in: float) -> Tensor:
        """Counts a result for which each element takes `fan_in` multiplications."""
        self.multiplies += elements(shape) * fan_in
        self.results.append([shape])
        return Shaped(shape)

    def norm(self, name: str, x: Tensor) -> Tensor:
        return self.rms_norm(x, self.weight(name, x.shape[-1:], value=1.0))

    def convolve(
        self,
        name: str,
        x: Tensor,
        channels: int,
        size: int,
        stride: int = 1,
        gain: float = 1.0,
        *,
        centred: bool = False,
        hidden: bool = True,
    ) -> Tensor:
        """`centred` pads both sides alike, as PyTorch does. With a stride, TensorFlow pads the far side more.

        A layer that is not `hidden` reads or writes codes or scores, as an embedding or an output layer does.
        """
        before = x.shape[-1].size
        weights = self._kernel_and_bias(name, [size, size, before, channels], channels, size**2 * before, gain, hidden)
        return self.convolution(x, *weights, stride, centred)

    def convolve_up(self, name: str, x: Tensor, channels: int, stride: int) -> Tensor:
        """The transposed convolution, with a kernel of two strides so that every pixel is covered equally."""
        before = x.shape[-1].size
        weights = self._kernel_and_bias(name, [2 * stride, 2 * stride, channels, before], channels, 4 * before, 1.0)
        return self.transposed_convolution(x, *weights, stride)

    def _kernel_and_bias(
        self, name: str, sizes: list[int], channels: int, fan_in: int, gain: float, hidden: bool = True
    ) -> tuple[Tensor, Tensor]:
        bias = self.weight(f"{name}/bias", [Dimension("channels", channels)])
        shape = [Dimension(f"kernel_{axis}", size) for axis, size in enumerate(sizes)]
        return self.weight(f"{name}/kernel", shape, gain / fan_in**0.5, row_dims=3 if hidden else 0), bias

    # The rest are the operations that a model overrides.

    def weight(self, name: str, shape: Shape, deviation: float = 0.0, value: float = 0.0, row_dims: int = 0) -> Tensor:
        """It starts as normal noise or, with no deviation, as `value`.

        A hidden layer's weight is a matrix, whose rows are its first `row_dims` dimensions. Muon trains only those.
        """
        if row_dims:
            self.matrices[f"{self.role.scope}/{name}"] = row_dims
        self.weights[f"{self.role.scope}/{name}"] = shape
        return Shaped(shape)

    def block(self, layers: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`layers(x)`, of which `recompute_grad` keeps only the input."""
        first, weights, sums, y = len(self.results), len(self.weights), len(self.sums), layers(x)
        self.results[first:] = [[shape for results in self.results[first:] for shape in results]]
        self.block_weights.append(list(self.weights)[weights:])
        for at in [at for at in range(sums, len(self.sums)) if self.sums[at].is_forward][
            :-1
        ]:  # no gradient reads the last
            self.sums[at] = self.sums[at]._replace(is_recomputed=True)
        return y

    def blocks(self, each: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
        for layers in each:
            x = self.block(layers, x)
        return x

    def _tally_sums(self, x: Tensor, results: Sequence[Tensor], input_dims: int = 1) -> Sequence[Tensor]:
        self.sums += [Sum(y.shape, x.shape[-input_dims:], is_forward=True) for y in results]
        self.sums.append(Sum(x.shape, results[0].shape[len(x.shape) - input_dims :], is_forward=False))
        return results

    def dense(self, x: Tensor, weight: Tensor, input_dims: int = 1) -> Tensor:
        y = self.product([*x.shape[:-input_dims], *weight.shape[input_dims:]], elements(x.shape[-input_dims:]))
        return self._tally_sums(x, [y], input_dims)[0]

    def logits(self, x: Tensor, weight: Tensor, tokens: int) -> Tensor:
        self.multiplies += elements(x.shape) * tokens  # the vocabulary's padding is no useful work
        return self._tally_sums(x, [Shaped([*x.shape[:-1], weight.shape[-1]])])[0]

    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        self.sums.append(Sum([*ids.shape, table.shape[-1]], table.shape[:1], is_forward=True))
        return Shaped(self.sums[-1].shape)

    def to_heads(self, x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._tally_sums(x, [self.product([*x.shape[:-1], *w.shape[1:]], x.shape[-1].size) for w in weights])

    def convolution(self, x: Tensor, kernel: Tensor, bias: Tensor, stride: int, centred: bool) -> Tensor:
        shape = image_dims(x.shape[0], size_of(x).shrunk(stride), bias.shape[0].size)
        return self.product(shape, elements(kernel.shape[:-1]))

    def transposed_convolution(self, x: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
        return self.product(
            image_dims(x.shape[0], size_of(x).enlarged(stride), bias.shape[0].size), 4 * x.shape[-1].size
        )

    def max_pool(self, x: Tensor, stride: int, overlap: int = 0) -> Tensor:
        return Shaped(image_dims(x.shape[0], size_of(x).shrunk(stride), x.shape[-1].size))

    def repeat_pixels(self, x: Tensor, factor: int) -> Tensor:
        return Shaped(image_dims(x.shape[0], size_of(x).enlarged(factor), x.shape[-1].size))

    def _same_shape(self, x: Tensor, *others: Any) -> Tensor:
        return x

    # Each network has one `activation` function, which its file in `models` chooses.
    activation = rms_norm = group_norm = float32 = merge_heads = attend_in_image = _same_shape
    embed_digits = digit_logits = _same_shape


@dataclass(frozen=True)
class Description:
    """What planning, the mesh and a checkpoint's check need to know of a model, whichever kind it is."""

    networks: list[Layers]  # each has been run on one example's shapes. The model's own comes first.
    logits: list[Shape]  # the image's come first
    logit_bytes: int
    logit_copies: int  # that exist together, their gradient included
    inputs: dict[str, tuple[list[int], str]]  # one example's shapes and dtypes
    size_keys: str  # those to lower for a smaller model
    # For each dimension that a layout can split, the sizes that it takes, by the keys that set them.
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    heads: int = 1
    first_pass: float = 0.0  # the multiplies that `prepare` takes for an example, if there are microbatches
