"""The shapes of a model's weights and layers, from its config alone. A test holds them to the real model's."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.config.schema import Config, DalleConfig, VaeConfig, padded_vocabulary
from mesh_dalle.config.side_networks import Convolution, discriminator_layers, perceptual_layers, text_encoder_matrices

SMALLEST_FACTORED_SIDE = 32  # of the matrices whose second moment Adafactor keeps as rows and columns

Dimension = tuple[str, int]  # the name that a layout may split it by, and its size


class Weight(NamedTuple):
    dimensions: tuple[Dimension, ...]
    copies: int = 1
    role: Literal["model", "discriminator", "frozen"] = "model"

    def size(self, plan: MeshPlan | None = None) -> int:
        """Of all its copies: whole, or on one device."""
        return self.copies * math.prod(size // (plan.ways(name) if plan else 1) for name, size in self.dimensions)


def _residual_layers(config: VaeConfig, side: int, pixels: int, outputs: int) -> Iterator[Convolution]:
    def blocks(width: int, copies: int) -> Iterator[Convolution]:
        yield Convolution(3, width, width, side, copies)
        yield Convolution(1, width, width, side, copies, ends_block=True)

    before, after = pixels, outputs
    for depth, width, stride in config.convblocks:
        kernel = 1 if stride == 1 else 2 * stride
        yield Convolution(kernel, width, after, side, transposed=stride > 1)
        side //= stride
        yield Convolution(kernel, before, width, side)
        yield from blocks(width, 2 * (depth - 1))  # the encoder's and the decoder's
        before = after = width
    yield from blocks(before, 1)
    yield Convolution(1, before, config.latent_channels, side)


def _bottleneck_layers(config: VaeConfig, side: int, pixels: int, outputs: int) -> Iterator[Convolution]:
    def blocks(before: int, width: int, kernels: tuple[int, ...], copies: int) -> Iterator[Convolution]:
        widths = [before, *[width // 4] * 3, width]
        for index, kernel in enumerate(kernels):
            yield Convolution(kernel, widths[index], widths[index + 1], side, copies, ends_block=index == 3)
        if before != width:
            yield Convolution(1, before, width, side)

    widths = [width for _, width, _ in config.convblocks]
    yield Convolution(7, pixels, widths[0], side)
    yield Convolution(1, widths[0], outputs, side)
    entering = zip([widths[0], *widths[:-1]], [*widths[1:], config.code_width], strict=True)
    for (depth, width, stride), befores in zip(config.convblocks, entering, strict=True):
        side //= stride
        for before, kernels in zip(befores, [(3, 3, 3, 1), (1, 3, 3, 3)], strict=True):
            yield from blocks(before, width, kernels, 1)
            yield from blocks(width, width, kernels, depth - 2)
    yield Convolution(1, widths[-1], config.latent_channels, side)


def convolutions(config: VaeConfig) -> list[Convolution]:
    """Of the encoder and the decoder. The last gives the latents."""
    pixels = config.n_channels * config.stack_factor**2
    outputs = pixels * (2 if config.reconstruction_loss == "logit_laplace" else 1)
    layers = _residual_layers if config.block_type == "residual" else _bottleneck_layers
    return list(layers(config, config.dataset.image_size // config.stack_factor, pixels, outputs))


def _vae_weights(config: VaeConfig) -> Iterator[Weight]:
    def weight(*sizes: int, copies: int = 1) -> Weight:
        return Weight(tuple(("", size) for size in sizes), copies)

    def of_layers(layers: Iterable[Convolution]) -> Iterator[Weight]:
        for layer in layers:
            channels = (layer.outputs, layer.inputs) if layer.transposed else (layer.inputs, layer.outputs)
            yield weight(layer.kernel, layer.kernel, *channels, copies=layer.copies)
            yield weight(layer.outputs, copies=layer.copies)

    yield from of_layers(convolutions(config))
    yield from (each._replace(role="frozen") for each in of_layers(perceptual_layers(config)))
    yield from (each._replace(role="discriminator") for each in of_layers(discriminator_layers(config)))
    yield weight(config.code_width, copies=config.block_type == "residual")  # the norm
    if config.quantizer == "fsq":
        yield from of_layers([Convolution(1, config.latent_channels, config.code_width, config.image_grid)])
    else:
        yield weight(config.num_tokens, config.code_width)


def _transformer_weights(config: DalleConfig) -> Iterator[Weight]:
    embed, wide = ("embed_dim", config.n_embd), ("intermediate_expanded", 4 * config.n_embd)
    heads, head_size, layers = ("heads", config.n_heads), ("", config.n_embd // config.n_heads), config.n_layers
    if encoder := config.text_encoder_shape:
        tables = encoder.vocabulary * encoder.width + encoder.buckets * encoder.heads
        norms = (2 * encoder.layers + 1) * encoder.width
        yield Weight((("", text_encoder_matrices(config) + tables + norms),), role="frozen")
        yield Weight((("", encoder.width),))
        yield Weight((("", encoder.width), embed))
    for tokens in filter(None, (config.predicted_text_ids, config.image_vocab_size)):
        yield Weight((("vocab_dim", padded_vocabulary(tokens)), embed))
        yield Weight((embed, ("vocab_dim", padded_vocabulary(tokens))))
    yield Weight((("", config.text_seq_len), embed), 1 if config.text_encoder else 2)  # padding, and positions
    yield Weight((("", config.image_grid), embed), 2)  # rows and columns
    yield Weight((embed,), 2 * layers + 2)  # the norms and the image's start
    yield Weight((embed, heads, head_size), 3 * layers)
    yield Weight((heads, head_size, embed), layers)
    yield Weight((head_size,), 2 * layers * config.qk_norm)
    yield Weight((embed, wide), layers)
    yield Weight((wide, embed), layers)


def weights(config: Config) -> list[Weight]:
    return list(_vae_weights(config) if isinstance(config, VaeConfig) else _transformer_weights(config))


def parameters(config: Config, plan: MeshPlan | None = None) -> int:
    """In all or, with a plan, on one device."""
    return sum(weight.size(plan) for weight in weights(config))


def parameters_by_split(config: Config, plan: MeshPlan) -> dict[str, int]:
    counts = Counter[str]()
    for weight in weights(config):
        axes = sorted(plan.rules[name] for name, _ in weight.dimensions if plan.ways(name) > 1)
        counts[f"split over {' and '.join(axes)}" if axes else "whole on every device"] += weight.size()
    return dict(+counts)


def _split_over_data(weight: Weight, plan: MeshPlan) -> Weight:
    for axis, (name, size) in enumerate(dimensions := weight.dimensions):
        if name not in plan.rules and size % plan.ways("batch_dim") == 0:
            return weight._replace(dimensions=(*dimensions[:axis], ("batch_dim", size), *dimensions[axis + 1 :]))
    return weight


def _optimizer_state(config: Config, weight: Weight, plan: MeshPlan | None) -> list[Weight]:
    if config.optimizer == "adam":
        return 2 * [_split_over_data(weight, plan) if plan and config.split_optimizer_state else weight]
    dimensions, momentum = weight.dimensions, [weight] * (config.beta_1 > 0)
    largest = sorted(range(len(dimensions)), key=lambda axis: -dimensions[axis][1])[:2]
    if len(largest) < 2 or dimensions[largest[1]][1] < SMALLEST_FACTORED_SIDE:
        return [weight, *momentum]
    return [*(Weight(dimensions[:axis] + dimensions[axis + 1 :], weight.copies) for axis in largest), *momentum]


def state_bytes(config: Config, plan: MeshPlan | None = None) -> int:
    """The weights, the optimizer's state and the moving average: in all or, with a plan, on one device."""
    kept = weights(config)
    kept += [state for each in kept if each.role != "frozen" for state in _optimizer_state(config, each, plan)]
    kept += [each for each in weights(config) if each.role == "model" and config.ema_decay > 0]
    return 4 * sum(variable.size(plan) for variable in kept)
