"""The layers of `config/networks`, on a mesh."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mesh_dalle.config.networks.layers import Layers, Role, Shape
from mesh_dalle.models.ops import convolution, digits, layers, output, recomputation, splitting
from mesh_dalle.runtime.compat import mtf, tf


@dataclass
class Network(Layers):
    mesh: splitting.Mesh
    role: Role
    dtype: tf.DType  # of the activations
    activation: Callable[..., mtf.Tensor] = layers.relu
    seed: int = 0
    # Layers round a weight where they use it, so its gradient stays float32. A sampling loop would repeat that for
    # every token, so it asks for them rounded once.
    read_as: tf.DType = tf.float32
    recompute: bool = False
    stop_gradient: bool = False  # for a use that gives the weights no gradient
    kinds: Sequence[str] = ()  # of the blocks, if those of one kind differ only in their weights

    def weight(
        self, name: str, shape: Shape, deviation: float = 0.0, value: float = 0.0, row_dims: int = 0
    ) -> mtf.Tensor:
        """Makes or finds a float32 variable. Its first values depend on the seed and the name alone."""

        def normal(sizes: list[int], **_: object) -> tf.Tensor:
            return tf.random.stateless_normal(sizes, [self.seed, zlib.crc32(name.encode()) >> 1], stddev=deviation)

        variable = mtf.get_variable(
            self.mesh,
            f"{self.role.scope}/{name}",
            list(self.mesh.plan.stored(shape)),
            mtf.VariableDType(tf.float32, tf.float32, self.read_as if deviation else tf.float32),
            initializer=normal if deviation else tf.constant_initializer(value),
            trainable=self.role.trained,
        )
        variable.operation.role, variable.operation.row_dims = self.role, row_dims  # for the optimizer
        weight = splitting.gathered(variable, mtf.Shape(list(shape)), self.dtype if row_dims else variable.dtype)
        return mtf.stop_gradient(weight) if self.stop_gradient else weight

    def block(self, layers: Callable[[mtf.Tensor], mtf.Tensor], x: mtf.Tensor) -> mtf.Tensor:
        return recomputation.recomputed(layers, x) if self.recompute else layers(x)

    def blocks(self, each: Sequence[recomputation.Block], x: mtf.Tensor) -> mtf.Tensor:
        """A loop stacks the weights, and sums each gradient at once. That is cheap only if they are split."""
        may_loop = self.recompute and self.mesh.may_loop and self.mesh.plan.splits_weights
        size, rounds = recomputation.rounds_of(self.kinds if may_loop else ())
        return super().blocks(
            each[size * rounds :], recomputation.looped(each[: size * rounds], size, x) if size else x
        )

    def embed(self, ids: mtf.Tensor, table: mtf.Tensor) -> mtf.Tensor:
        return layers.embed(ids, table, self.dtype)

    dense = staticmethod(layers.dense)
    logits = staticmethod(output.logits)
    embed_digits = staticmethod(digits.add_to_embeddings)
    digit_logits = staticmethod(digits.add_to_logits)
    to_heads = staticmethod(layers.to_heads)
    merge_heads = staticmethod(layers.merge_heads)
    rms_norm = staticmethod(layers.rms_norm)
    float32 = staticmethod(mtf.to_float)
    group_norm = staticmethod(convolution.group_norm)
    attend_in_image = staticmethod(convolution.attend_in_image)
    max_pool = staticmethod(convolution.max_pool)
    repeat_pixels = staticmethod(convolution.repeat_pixels)
    transposed_convolution = staticmethod(convolution.transposed_convolution)
    convolution = staticmethod(convolution.convolution)
