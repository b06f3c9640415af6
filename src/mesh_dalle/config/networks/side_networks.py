"""The networks beside the two models. The weights of pretrained ones have their makers' names."""

from collections.abc import Callable

from mesh_dalle.config.networks.layers import Dimension, Layers, Tensor
from mesh_dalle.config.schema import TextEncoderShape

_RESNET_WIDTHS = (64, 128, 256)  # of the stages of ResNet-18 that are used


def discriminator(net: Layers, x: Tensor, width: int) -> Tensor:
    """Scores of overlapping patches of 38 pixels. It has no batch norm, which would make them depend on the mesh."""
    for layer in range(3):
        x = net.activation(net.convolve(f"layer_{layer}", x, width << layer, 4, 2, gain=2**0.5))
    return net.float32(net.convolve("scores", x, 1, 3, hidden=False))


def resnet(net: Layers, x: Tensor) -> list[Tensor]:
    """The features after the stem and after each stage. Batch norms are folded into the convolutions."""

    def layer(name: str, x: Tensor, channels: int, size: int, stride: int = 1) -> Tensor:
        return net.convolve(name, x, channels, size, stride, centred=True)

    found = [net.activation(layer("conv1", x, _RESNET_WIDTHS[0], 7, 2))]
    x = net.max_pool(found[0], 2, overlap=1)
    for stage, channels in enumerate(_RESNET_WIDTHS, 1):
        for block in range(2):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            branch = layer(f"{name}.conv2", net.activation(layer(f"{name}.conv1", x, channels, 3, stride)), channels, 3)
            x = net.activation(branch + (x if stride == 1 else layer(f"{name}.downsample.0", x, channels, 1, stride)))
        found.append(x)
    return found


def t5(net: Layers, shape: TextEncoderShape, ids: Tensor, attend: Callable[..., Tensor] = lambda q, *_: q) -> Tensor:
    """`attend` takes the queries, keys and values, and the biases of relative positions."""
    width, wide = Dimension("text_width", shape.width), Dimension("text_hidden", shape.hidden)
    inner = Dimension("text_heads", shape.heads * shape.head_size)
    by_bucket = [Dimension("buckets", shape.buckets), Dimension("text_head", shape.heads)]
    biases = net.weight("encoder.block.0.layer.0.SelfAttention.relative_attention_bias", by_bucket, 1.0)

    def dense(name: str, x: Tensor, outputs: Dimension) -> Tensor:
        return net.dense(x, net.weight(name, [x.shape[-1], outputs], x.shape[-1].size ** -0.5))

    def attention(name: str, x: Tensor) -> Tensor:
        x = net.norm(f"{name}.layer_norm", x)
        q, k, v = (dense(f"{name}.SelfAttention.{part}", x, inner) for part in "qkv")
        return dense(f"{name}.SelfAttention.o", attend(q, k, v, biases), width)

    def feed_forward(name: str, x: Tensor) -> Tensor:
        x = net.norm(f"{name}.layer_norm", x)
        inputs = [dense(f"{name}.DenseReluDense.{w}", x, wide) for w in (["wi_0", "wi_1"] if shape.gated else ["wi"])]
        return dense(f"{name}.DenseReluDense.wo", net.activation(*inputs), width)

    x = net.embed(ids, net.weight("shared", [Dimension("text_ids", shape.vocabulary), width], 1.0))
    for layer in range(shape.layers):
        x += attention(f"encoder.block.{layer}.layer.0", x)
        x += feed_forward(f"encoder.block.{layer}.layer.1", x)
    return net.norm("encoder.final_layer_norm", x)
