"""The VAE's choices of encoder and decoder. `convblocks` lists groups of [layers, channels, stride].

A group's first layer changes the resolution; the others are residual blocks. A decoder runs the groups backwards.
"""

from dataclasses import dataclass
from functools import partial

from mesh_dalle.config.networks import side_networks
from mesh_dalle.config.networks.layers import Description, Dimension, Layers, Role, Tensor, one_image
from mesh_dalle.config.networks.vqgan import Vqgan
from mesh_dalle.config.schema import VaeConfig
from mesh_dalle.errors import UserError

# Gumbel noise has a spread of 1.3. Logits that start well above it tell the decoder about the image from step one.
_LOGIT_SCALE = 4.0
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Residual:
    """Strided convolutions and plain residual blocks: small, and quick to train."""

    net: Layers
    config: VaeConfig

    def _block(self, name: str, x: Tensor) -> Tensor:
        net, channels = self.net, x.shape[-1].size
        branch = net.convolve(f"{name}/conv_0", net.activation(x), channels, 3)
        return x + net.convolve(f"{name}/conv_1", net.activation(branch), channels, 1, gain=0.5)

    def encode(self, x: Tensor) -> Tensor:
        net = self.net
        for group, (depth, channels, stride) in enumerate(self.config.convblocks):
            name, size = f"encoder/group_{group}", 1 if stride == 1 else 2 * stride
            x = net.convolve(f"{name}/down", net.activation(x) if group else x, channels, size, stride)
            for block in range(1, depth):
                x = net.block(partial(self._block, f"{name}/block_{block}"), x)
        x = net.float32(net.norm("encoder/norm", x)) * (_LOGIT_SCALE if self.config.quantizer == "gumbel" else 1)
        return net.convolve("encoder/logits", x, self.config.latent_channels, 1, hidden=False)

    def decode(self, x: Tensor, outputs: int) -> Tensor:
        net = self.net
        x = net.block(partial(self._block, "decoder/entry"), x)
        for group, (depth, _, stride) in reversed(list(enumerate(self.config.convblocks))):
            name, channels = f"decoder/group_{group}", self.config.convblocks[group - 1][1] if group else outputs
            for block in range(1, depth):
                x = net.block(partial(self._block, f"{name}/block_{block}"), x)
            if stride == 1:
                x = net.convolve(f"{name}/up", net.activation(x), channels, 1)
            else:
                x = net.convolve_up(f"{name}/up", net.activation(x), channels, stride)
        return x


@dataclass(frozen=True)
class Bottleneck:
    """The DALL-E paper's: bottleneck blocks, max pooling on the way down and nearest neighbours on the way up."""

    net: Layers
    config: VaeConfig

    def _block(self, name: str, channels: int, sizes: tuple[int, ...], x: Tensor) -> Tensor:
        net, branch = self.net, x
        for index, (width, size) in enumerate(zip([channels // 4] * 3 + [channels], sizes, strict=True)):
            branch = net.convolve(f"{name}/conv_{index}", net.activation(branch), width, size)
        skip = x if x.shape[-1].size == channels else net.convolve(f"{name}/skip", x, channels, 1)
        return skip + branch / sum(depth - 1 for depth, _, _ in self.config.convblocks) ** 2

    def encode(self, x: Tensor) -> Tensor:
        net = self.net
        x = net.convolve("encoder/stem", x, self.config.convblocks[0][1], 7)
        for group, (depth, channels, stride) in enumerate(self.config.convblocks):
            x = net.max_pool(x, stride)
            for block in range(1, depth):
                x = net.block(partial(self._block, f"encoder/group_{group}/block_{block}", channels, (3, 3, 3, 1)), x)
        return net.convolve(
            "encoder/logits", net.float32(net.activation(x)), self.config.latent_channels, 1, hidden=False
        )

    def decode(self, x: Tensor, outputs: int) -> Tensor:
        net = self.net
        for group, (depth, channels, stride) in reversed(list(enumerate(self.config.convblocks))):
            for block in range(1, depth):
                x = net.block(partial(self._block, f"decoder/group_{group}/block_{block}", channels, (1, 3, 3, 3)), x)
            x = net.repeat_pixels(x, stride)
        return net.convolve("decoder/pixels", net.activation(x), outputs, 1)


class VaeLayers:
    def __init__(self, net: Layers, config: VaeConfig) -> None:
        self.net, self.config = net, config
        own = Residual if config.block_type == "residual" else Bottleneck
        self.coder = Vqgan(net, config.convblocks, config.vqgan) if config.vqgan else own(net, config)
        self.code_width = config.vqgan.code_channels if config.vqgan else config.code_width
        self.laplace = config.reconstruction_loss == "logit_laplace"
        self.output_channels = config.n_channels * (2 if self.laplace else 1) * config.stack_factor**2

    def codebook(self) -> Tensor:
        shape = [Dimension("codes", self.config.num_tokens), Dimension("channels", self.code_width)]
        return self.net.weight("decoder/codebook", shape, 0.5)

    def from_codes(self, x: Tensor) -> Tensor:
        """The decoder's input, from each cell's digits or from its mixture of codes."""
        if self.config.quantizer == "fsq":
            return self.net.convolve("decoder/from_digits", x, self.code_width, 1, gain=0.5, hidden=False)
        return self.net.dense(x, self.codebook())


def describe(config: VaeConfig) -> Description:
    if (layers := sum(depth for depth, _, _ in config.convblocks)) > _MOST_LAYERS:
        raise UserError(f"convblocks has {layers:,} layers; the limit is {_MOST_LAYERS:,}.")
    model, size, stack = VaeLayers(net := Layers(Role.VAE), config), config.dataset.size, config.stack_factor

    model.coder.encode(one_image(size.shrunk(stack), config.n_channels * stack**2))
    logits, encoder_multiplies = net.results.pop(), net.multiplies
    model.coder.decode(model.from_codes(one_image(config.grid, config.latent_channels)), model.output_channels)

    # The perceptual network sees both pictures, and passes one gradient back. The discriminator learns from both, and
    # then does as the perceptual network does for one.
    perceptual, discriminator = Layers(Role.PERCEPTUAL, passes=3, kept=1), Layers(Role.DISCRIMINATOR, passes=8, kept=3)
    if config.perceptual_weight:
        side_networks.resnet(perceptual, one_image(size, 3))
    if config.discriminator_weight:
        side_networks.discriminator(discriminator, one_image(size, config.n_channels), config.discriminator_channels)
    return Description(
        networks=[net, perceptual, discriminator],
        logits=logits,
        logit_bytes=4,
        logit_copies=3,  # with the soft codes
        inputs={"image": ([*size, config.n_channels], "uint8")},
        size_keys="convblocks or num_tokens",
        first_pass=encoder_multiplies if config.usage_weight else 0.0,
    )
