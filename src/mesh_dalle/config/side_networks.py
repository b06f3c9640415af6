"""The sizes of the networks beside the two models: the perceptual one, the discriminator and the text encoder."""

from collections.abc import Iterator
from typing import NamedTuple

from mesh_dalle.config.schema import PERCEPTUAL_WIDTHS, DalleConfig, VaeConfig


class Convolution(NamedTuple):
    kernel: int
    inputs: int
    outputs: int
    side: int  # of its result
    copies: int = 1
    ends_block: bool = False
    transposed: bool = False

    @property
    def multiplies(self) -> int:
        taps = 2 if self.transposed else self.kernel  # a transposed kernel spans two strides
        return self.copies * (taps * self.side) ** 2 * self.inputs * self.outputs


def _halved(config: VaeConfig, times: int) -> int:
    return -(-config.dataset.image_size // 2**times)


def perceptual_layers(config: VaeConfig) -> Iterator[Convolution]:
    if config.perceptual_weight:
        yield Convolution(7, 3, before := PERCEPTUAL_WIDTHS[0], _halved(config, 1))
        for stage, width in enumerate(PERCEPTUAL_WIDTHS):
            yield Convolution(3, before, width, side := _halved(config, stage + 2))
            yield Convolution(3, width, width, side, copies=3)
            yield Convolution(1, before, width, side, copies=stage > 0)
            before = width


def discriminator_layers(config: VaeConfig) -> Iterator[Convolution]:
    if config.discriminator_weight:
        widths = [config.n_channels, *(config.discriminator_channels << layer for layer in range(3))]
        yield from (Convolution(4, widths[layer], widths[layer + 1], _halved(config, layer + 1)) for layer in range(3))
        yield Convolution(3, widths[-1], 1, _halved(config, 3))


def text_encoder_matrices(config: DalleConfig) -> int:
    """The weights that each token is multiplied by."""
    if not (shape := config.text_encoder_shape):
        return 0
    return shape.layers * shape.width * (4 * shape.heads * shape.head_size + (2 + shape.gated) * shape.hidden)
