"""The discrete VAE: uint8 images to a grid of codes and back, trained through Gumbel-softmax."""

import math

from mesh_dalle.compat import mtf, tf
from mesh_dalle.config.schema import VaeConfig
from mesh_dalle.models import convolution, layers, local, noise
from mesh_dalle.models.noise import Noise
from mesh_dalle.models.vae_networks import Bottleneck, Residual

Batch = dict[str, mtf.Tensor]
# The logit-Laplace density is infinite at 0 and 1, so pixels are moved this far inside.
_MARGIN = 0.1


def logit_laplace_nats(x: tf.Tensor, mean: tf.Tensor, log_scale: tf.Tensor) -> tf.Tensor:
    """Minus the log density, at x in (0, 1), of the sigmoid of a Laplace variable."""
    return tf.abs(tf.log(x / (1 - x)) - mean) * tf.exp(-log_scale) + log_scale + tf.log(2 * x * (1 - x))


def kl_from_uniform(logits: tf.Tensor) -> tf.Tensor:
    log_p = tf.nn.log_softmax(logits)
    return tf.reduce_sum(tf.exp(log_p) * log_p, -1) + math.log(logits.shape[-1])


def gumbel_softmax(logits: mtf.Tensor, random: Noise, temperature: mtf.Tensor, *, hard: bool) -> mtf.Tensor:
    """`hard` gives one-hot codes with the gradient of the soft ones."""

    def gumbel_softmax(logits: tf.Tensor, keys: tf.Tensor, temperature: tf.Tensor) -> tuple[tf.Tensor, local.Backward]:
        codes, sharpness = logits.shape[-1], 1 / temperature
        noisy = (logits + noise.gumbel(keys, tf.range(codes))) * sharpness
        soft = tf.nn.softmax(noisy)

        def backward(dy: tf.Tensor) -> tuple[tf.Tensor | None, ...]:
            return (dy - tf.reduce_sum(dy * soft, -1, keepdims=True)) * soft * sharpness, None, None

        return tf.one_hot(tf.argmax(noisy, -1), codes) if hard else soft, backward

    inputs = [logits, random.rows("gumbel", logits.shape.dims[1:-1]), temperature]
    return local.custom(gumbel_softmax, inputs, (logits.shape.dims, tf.float32))[0]


def usage_kl(logits: mtf.Tensor, share: mtf.Tensor) -> mtf.Tensor:
    """The KL from uniform of the batch's average code distribution: low when every code is used somewhere."""
    _, height, width, codes = logits.shape.dims

    def average(logits: tf.Tensor, share: tf.Tensor) -> tuple[tf.Tensor, local.Backward]:
        p = tf.nn.softmax(layers.matrix(logits))
        cell_share = tf.repeat(share / (height.size * width.size), height.size * width.size)[:, None]

        def backward(dy: tf.Tensor) -> tuple[tf.Tensor, None]:
            d_logits = (dy - tf.matmul(p, dy[:, None])) * p * cell_share
            return tf.reshape(d_logits, logits.shape), None

        return tf.matmul(cell_share, p, transpose_a=True)[0], backward

    (usage,) = local.custom(average, [logits, share], ([codes], tf.float32))
    return local.apply(lambda q: tf.reduce_sum(q * tf.log(q * codes.size + 1e-10)), [usage], [])


class Vae:
    def __init__(self, mesh: mtf.Mesh, config: VaeConfig, *, training: bool) -> None:
        self.config, self.training = config, training
        self.dtype = tf.bfloat16 if config.bf_16 else tf.float32
        self.weights = layers.Weights(mesh, "vae", config.seed)
        network = Residual if config.block_type == "residual" else Bottleneck
        self.network = network(self.weights, config, training and config.recompute_grad)
        self.laplace = config.reconstruction_loss == "logit_laplace"

    def logits(self, image: mtf.Tensor) -> mtf.Tensor:
        x = local.apply(lambda x: tf.cast(tf.cast(x, tf.float32) / 127.5 - 1, self.dtype), [image], dtype=self.dtype)
        return self.network.encode(convolution.space_to_depth(x, self.config.stack_factor))

    def _codebook(self) -> mtf.Tensor:
        dims = [mtf.Dimension("codes", self.config.num_tokens), mtf.Dimension("channels", self.network.code_width)]
        return self.weights.normal("decoder/codebook", dims, 0.5)

    def _outputs(self, x: mtf.Tensor) -> mtf.Tensor:
        """For each pixel its channels' values or, for the logit-Laplace loss, their means and then their log scales."""
        stack = self.config.stack_factor
        y = self.network.decode(x, self.config.n_channels * (2 if self.laplace else 1) * stack**2)
        return mtf.cast(convolution.depth_to_space(y, stack), tf.float32)

    def encode(self, image: mtf.Tensor) -> mtf.Tensor:
        """The likeliest code of each cell, with no noise: [batch, height, width]."""
        return _likeliest(self.logits(image))

    def decode(self, tokens: mtf.Tensor) -> mtf.Tensor:
        """Pixels from 0 to 255, as int32."""
        channels = self.config.n_channels

        def pixels(y: tf.Tensor) -> tf.Tensor:
            x = (tf.sigmoid(y[..., :channels]) - _MARGIN) / (1 - 2 * _MARGIN) if self.laplace else (y + 1) / 2
            return tf.cast(tf.round(tf.clip_by_value(x, 0, 1) * 255), tf.int32)

        y = self._outputs(layers.embed(tokens, self._codebook(), self.dtype))
        return local.apply(pixels, [y], convolution.image_dims(y.shape[0], y.shape[1].size, channels), tf.int32)

    def _reconstruction_loss(self, y: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
        x = tf.cast(image, tf.float32) / 255
        if self.laplace:
            return tf.reduce_mean(logit_laplace_nats(x * (1 - 2 * _MARGIN) + _MARGIN, *tf.split(y, 2, -1)), [1, 2, 3])
        return tf.reduce_mean(tf.square((y + 1) / 2 - x), [1, 2, 3])

    def prepare(self, batch: Batch) -> Batch:
        """What needs the whole batch, done before it is cut into microbatches: each image's share of the mean."""
        return batch | {"share": batch["weight"] / mtf.reduce_sum(batch["weight"])}

    def loss(self, batch: Batch) -> tuple[mtf.Tensor, Batch]:
        """A prepared (micro)batch's part of the loss, and sums for the log."""
        config, image, weight = self.config, batch["image"], batch["weight"]
        examples = image.shape.dims[:1]
        logits = self.logits(image)
        hard = config.train_gumbel_hard if self.training else config.eval_gumbel_hard
        codes = gumbel_softmax(logits, Noise(batch["noise"]), batch["temperature"], hard=hard)
        y = self._outputs(layers.dense(mtf.cast(codes, self.dtype), self._codebook()))

        each = local.apply(self._reconstruction_loss, [y, image], examples)
        sums = {"reconstruction_loss": mtf.reduce_sum(each * weight)}
        if config.kl_weight or not self.training:
            kl = local.apply(lambda logits: tf.reduce_mean(kl_from_uniform(logits), [1, 2]), [logits], examples)
            sums["kl"] = mtf.reduce_sum(kl * weight)
            # The paper divides the whole bound by the number of pixel values, and a cell stands for this many.
            each += kl * batch["kl_weight"] / (config.n_channels * config.downsampling**2)
        loss = mtf.reduce_sum(each * batch["share"])
        if config.usage_weight:
            loss += usage_kl(logits, batch["share"]) * config.usage_weight

        tokens = _likeliest(logits)
        sums["code_counts"] = local.apply(self._count_codes, [weight, tokens], logits.shape.dims[-1:])
        if not self.training:
            error = mtf.cast(self.decode(tokens), tf.float32) - mtf.cast(image, tf.float32)
            sums["squared_error"] = mtf.reduce_sum(mtf.reduce_mean(mtf.square(error), output_shape=examples) * weight)
        return loss, sums

    def _count_codes(self, weight: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        counts = tf.broadcast_to(weight[:, None, None], tokens.shape)
        return tf.math.unsorted_segment_sum(counts, tokens, self.config.num_tokens)


def _likeliest(logits: mtf.Tensor) -> mtf.Tensor:
    return local.apply(lambda x: tf.argmax(x, -1, output_type=tf.int32), [logits], logits.shape.dims[:-1], tf.int32)
