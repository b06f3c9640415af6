"""Between the VAE's encoder and its decoder: how a cell's latent vector becomes a code, and a code a vector again.

Each kind gives `tokens` of latents, the `vectors` of tokens, and `relaxed` vectors that a gradient can pass through.
"""

import math
from dataclasses import dataclass

import numpy as np

from mesh_dalle.config.networks.layers import image_dims, size_of
from mesh_dalle.config.networks.vae import VaeLayers
from mesh_dalle.models.ops import kernels, layers, noise
from mesh_dalle.models.ops.kernels import Batch
from mesh_dalle.models.ops.noise import Noise
from mesh_dalle.runtime.compat import mtf, tf

_INSIDE = 0.01  # keeps a saturated channel from rounding to a level past the last


def kl_from_uniform(logits: tf.Tensor) -> tf.Tensor:
    log_p = tf.nn.log_softmax(logits)
    return tf.reduce_sum(tf.exp(log_p) * log_p, -1) + math.log(logits.shape[-1])


def mean_kl(logits: mtf.Tensor) -> mtf.Tensor:
    """Of each image's cells."""

    def mean_kl(logits: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(kl_from_uniform(logits), [1, 2])

    return kernels.apply(mean_kl, [logits], logits.shape.dims[:1])


def gumbel_softmax(logits: mtf.Tensor, random: Noise, temperature: mtf.Tensor, *, hard: bool) -> mtf.Tensor:
    """`hard` gives one-hot codes with the gradient of the soft ones."""

    def gumbel_softmax(
        logits: tf.Tensor, keys: tf.Tensor, temperature: tf.Tensor
    ) -> tuple[tf.Tensor, kernels.Backward]:
        codes, sharpness = logits.shape[-1], 1 / temperature
        noisy = (logits + noise.gumbel(keys, tf.range(codes))) * sharpness
        soft = tf.nn.softmax(noisy)

        def backward(dy: tf.Tensor) -> tuple[tf.Tensor | None, ...]:
            return (dy - tf.reduce_sum(dy * soft, -1, keepdims=True)) * soft * sharpness, None, None

        return tf.one_hot(tf.argmax(noisy, -1), codes) if hard else soft, backward

    inputs = [logits, random.rows("gumbel", logits.shape.dims[1:-1]), temperature]
    return kernels.custom(gumbel_softmax, inputs, (logits.shape.dims, tf.float32))[0]


def _in_thirds(x: tf.Tensor) -> list[tf.Tensor]:
    """Three terms that add up to x, and that bfloat16 each holds exactly. XLA would drop a cast there and back."""

    def leading(x: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), -(1 << 16)), tf.float32)

    first = leading(x)
    return [first, second := leading(x - first), x - first - second]


def exact_products(rows: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    """In float32's precision, though a TPU rounds a product's inputs to bfloat16, and a GPU to TensorFloat-32."""
    (a, b, c), (x, y, z) = _in_thirds(rows), _in_thirds(others)
    return tf.matmul(tf.concat([c, b, a, b, a, a], 1), tf.concat([x, y, z, x, y, x], 1), transpose_b=True)


def closeness(x: mtf.Tensor, codebook: mtf.Tensor) -> mtf.Tensor:
    """An imported VQGAN's logits: minus the squared distance to each code, but for a term that all codes share."""

    def closeness(x: tf.Tensor, codebook: tf.Tensor) -> tf.Tensor:
        products = exact_products(layers.matrix(tf.cast(x, tf.float32)), codebook)
        return tf.reshape(2 * products - tf.reduce_sum(tf.square(codebook), 1), [*x.shape[:3], -1])

    dims = image_dims(x.shape[0], size_of(x), codebook.shape[0].size)
    return kernels.apply(closeness, [x, codebook], dims, tf.float32)


def code_usage(logits: mtf.Tensor, share: mtf.Tensor) -> mtf.Tensor:
    """These images' part of the batch's average code distribution."""
    _, height, width, codes = logits.shape.dims

    def average(logits: tf.Tensor, share: tf.Tensor) -> tuple[tf.Tensor, kernels.Backward]:
        p = tf.nn.softmax(layers.matrix(logits))
        cell_share = tf.repeat(share / (height.size * width.size), height.size * width.size)[:, None]

        def backward(dy: tf.Tensor) -> tuple[tf.Tensor, None]:
            d_logits = (dy - tf.matmul(p, dy[:, None])) * p * cell_share
            return tf.reshape(d_logits, logits.shape), None

        return tf.matmul(cell_share, p, transpose_a=True)[0], backward

    return kernels.custom(average, [logits, share], ([codes], tf.float32))[0]


def usage_kl(part: mtf.Tensor, whole: mtf.Tensor) -> mtf.Tensor:
    """A part of the KL from uniform of a batch's code usage, which is low when every code is used somewhere.

    The parts add up to the KL. So do their gradients, even with `whole` held constant: the gradient through it is the
    same for every code, and a softmax passes none of that on.
    """

    def kl(part: tf.Tensor, whole: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(part * tf.log(whole * whole.shape[0] + 1e-10))

    return kernels.apply(kl, [part, whole], [])


@dataclass(frozen=True)
class Gumbel:
    """The latents are logits over a learnt codebook, and training decodes a Gumbel-softmax mixture of its rows."""

    model: VaeLayers
    dtype: tf.DType
    hard: bool

    def tokens(self, logits: mtf.Tensor) -> mtf.Tensor:
        def argmax(x: tf.Tensor) -> tf.Tensor:
            return tf.argmax(x, -1, output_type=tf.int32)

        return kernels.apply(argmax, [logits], logits.shape.dims[:-1], tf.int32)

    def vectors(self, tokens: mtf.Tensor) -> mtf.Tensor:
        return layers.embed(tokens, self.model.codebook(), self.dtype)

    def relaxed(self, logits: mtf.Tensor, batch: Batch) -> mtf.Tensor:
        mixture = gumbel_softmax(logits, Noise(batch["noise"]), batch["temperature"], hard=self.hard)
        return self.model.from_codes(mtf.cast(mixture, self.dtype))


@dataclass(frozen=True)
class Fsq:
    """Finite scalar quantisation (Mentzer and others, 2023). A few channels are each rounded to a few levels, and
    those are the token's digits. There is no codebook to collapse, and no tensor as wide as one.
    """

    model: VaeLayers
    levels: list[int]
    dtype: tf.DType

    def tokens(self, latents: mtf.Tensor) -> mtf.Tensor:
        def join_digits(latents: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(tf.cast(tf.round(self._bounded(latents)), tf.int32) * self._place_values, -1)

        return kernels.apply(join_digits, [latents], latents.shape.dims[:-1], tf.int32)

    def vectors(self, tokens: mtf.Tensor) -> mtf.Tensor:
        def split_digits(tokens: tf.Tensor) -> tf.Tensor:
            return self._centred(tf.cast(tokens[..., None] // self._place_values % self.levels, tf.float32))

        dims = image_dims(tokens.shape[0], size_of(tokens), len(self.levels))
        return self.model.from_codes(kernels.apply(split_digits, [tokens], dims, self.dtype))

    def relaxed(self, latents: mtf.Tensor, batch: Batch) -> mtf.Tensor:
        def round_straight_through(latents: tf.Tensor) -> tf.Tensor:
            digits = self._bounded(latents)
            return self._centred(digits + tf.stop_gradient(tf.round(digits) - digits))

        return self.model.from_codes(kernels.apply(round_straight_through, [latents], dtype=self.dtype))

    @property
    def _place_values(self) -> np.ndarray:
        return np.cumprod([1, *self.levels[:-1]], dtype=np.int32)

    def _bounded(self, latents: tf.Tensor) -> tf.Tensor:
        halves = np.array(self.levels, np.float32) / 2
        return tf.tanh(latents) * (halves - _INSIDE) + (halves - 0.5)

    def _centred(self, digits: tf.Tensor) -> tf.Tensor:
        """Between -2 and 2, for a spread near 1."""
        return tf.cast((digits + 0.5) * (4 / np.array(self.levels, np.float32)) - 2, self.dtype)
