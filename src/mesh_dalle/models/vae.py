"""The discrete VAE: uint8 images to a grid of codes and back, trained through Gumbel-softmax or rounding."""

from mesh_dalle.config.networks.layers import Role, image_dims, size_of
from mesh_dalle.config.networks.vae import VaeLayers
from mesh_dalle.config.schema import VaeConfig
from mesh_dalle.models import sharpening
from mesh_dalle.models.ops import alpha, convolution, kernels, layers
from mesh_dalle.models.ops.kernels import Batch
from mesh_dalle.models.ops.microbatches import sum_over_microbatches
from mesh_dalle.models.ops.network import Network
from mesh_dalle.models.quantizers import Fsq, Gumbel, closeness, code_usage, mean_kl, usage_kl
from mesh_dalle.runtime.compat import mtf, tf

# The logit-Laplace density is infinite at 0 and 1, so pixels are moved this far inside.
_MARGIN = 0.1
_ROUNDED = 0.01  # errors that are smaller than this count as if squared, so that their gradient fades


def logit_laplace_nats(x: tf.Tensor, mean: tf.Tensor, log_scale: tf.Tensor) -> tf.Tensor:
    """Minus the log density, at x in (0, 1), of the sigmoid of a Laplace variable."""
    return tf.abs(tf.log(x / (1 - x)) - mean) * tf.exp(-log_scale) + log_scale + tf.log(2 * x * (1 - x))


def absolute_error(made: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Past black or white, `made` is clipped anyway. Overshooting is then free, and so backgrounds come out pure."""
    error = made - x
    is_clipped = ((x <= 0) & (error < 0)) | ((x >= 1) & (error > 0))
    return tf.sqrt(tf.square(error * tf.cast(~is_clipped, error.dtype)) + _ROUNDED**2) - _ROUNDED


def _squared_error(*pictures: tf.Tensor) -> tf.Tensor:
    made, real = (alpha.weighted(x := tf.cast(each, tf.float32), x / 255) for each in pictures)
    return tf.reduce_mean(tf.square(made - real), [1, 2, 3])


@kernels.on_slices
def _silu(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)


class Vae(VaeLayers):
    """Its layers are in `config/networks/vae.py`. This adds pixels, codes and what is learnt."""

    def __init__(self, mesh: mtf.Mesh, config: VaeConfig, *, training: bool) -> None:
        self.training, self.dtype = training, tf.bfloat16 if config.bf_16 else tf.float32
        activation, recompute = _silu if config.vqgan else layers.relu, training and config.recompute_grad
        super().__init__(Network(mesh, Role.VAE, self.dtype, activation, config.seed, recompute=recompute), config)
        hard = config.train_gumbel_hard if training else config.eval_gumbel_hard
        fsq = config.quantizer == "fsq"
        self.quantizer = Fsq(self, config.fsq_levels, self.dtype) if fsq else Gumbel(self, self.dtype, hard)

    def _centred(self, image: tf.Tensor) -> tf.Tensor:
        x = tf.cast(image, tf.float32)
        return tf.cast(alpha.weighted(x / 127.5 - 1, x / 255), self.dtype)

    def latents(self, image: mtf.Tensor) -> mtf.Tensor:
        x = kernels.apply(self._centred, [image], dtype=self.dtype)
        x = self.coder.encode(convolution.space_to_depth(x, self.config.stack_factor))
        return closeness(x, self.codebook()) if self.config.vqgan else x

    def _outputs(self, x: mtf.Tensor) -> mtf.Tensor:
        """For each pixel its channels' values or, for the logit-Laplace loss, their means and then their log scales."""
        y = self.coder.decode(x, self.output_channels)
        return mtf.cast(convolution.depth_to_space(y, self.config.stack_factor), tf.float32)

    def encode(self, image: mtf.Tensor) -> mtf.Tensor:
        """The likeliest code of each cell, with no noise: [batch, height, width]."""
        return self.quantizer.tokens(self.latents(image))

    def decode(self, tokens: mtf.Tensor) -> mtf.Tensor:
        """Pixels from 0 to 255, as int32."""

        def pixels(y: tf.Tensor) -> tf.Tensor:
            return tf.cast(tf.round(alpha.cleaned(tf.clip_by_value(self._from_0_to_1(y), 0, 1)) * 255), tf.int32)

        y = self._outputs(self.quantizer.vectors(tokens))
        dims = image_dims(y.shape[0], size_of(y), self.config.n_channels)
        return kernels.apply(pixels, [y], dims, tf.int32)

    def predict(self, task: str, batch: Batch) -> Batch:
        tokens = batch["tokens"] if task == "decode" else self.encode(batch["image"])
        return {"tokens": tokens} if task == "encode" else {"image": self.decode(tokens)}

    def _from_0_to_1(self, y: tf.Tensor) -> tf.Tensor:
        if self.laplace:
            return (tf.sigmoid(y[..., : self.config.n_channels]) - _MARGIN) / (1 - 2 * _MARGIN)
        return (y + 1) / 2

    def _reconstruction_loss(self, y: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
        x = tf.cast(image, tf.float32) / 255
        if self.laplace:
            errors = logit_laplace_nats(x * (1 - 2 * _MARGIN) + _MARGIN, *tf.split(y, 2, -1))
        elif self.config.reconstruction_loss == "l1":
            errors = absolute_error((y + 1) / 2, x)
        else:
            errors = tf.square((y + 1) / 2 - x)
        return tf.reduce_mean(alpha.weighted(errors, x), [1, 2, 3])

    def prepare(self, batch: Batch, microbatches: int = 1) -> Batch:
        """What needs the whole batch, done before it is cut: each image's share of the mean, and the codes' usage."""

        def usage(part: Batch) -> mtf.Tensor:
            return code_usage(self.latents(part["image"]), part["share"])

        batch = batch | {"share": batch["weight"] / mtf.reduce_sum(batch["weight"])}
        if self.config.usage_weight and microbatches > 1:
            # The kernel takes the all-reduce here. Left pending, it would be repeated for every microbatch.
            batch["usage"] = kernels.apply(tf.identity, [sum_over_microbatches(usage, batch, microbatches)])
        return batch

    def loss(self, batch: Batch) -> tuple[mtf.Tensor, Batch]:
        """A prepared (micro)batch's part of the loss, and sums for the log."""
        config, image, weight = self.config, batch["image"], batch["weight"]
        examples = image.shape.dims[:1]
        tokens = self.quantizer.tokens(latents := self.latents(image))
        # An imported VQGAN was trained on its nearest codes.
        y = self._outputs(self.quantizer.vectors(tokens) if config.vqgan else self.quantizer.relaxed(latents, batch))
        y, judged = sharpening.balanced(y, config.discriminator_weight) if config.discriminator_weight else (y, y)

        each = kernels.apply(self._reconstruction_loss, [y, image], examples)
        sums = {"reconstruction_loss": mtf.reduce_sum(each * weight)}
        if (config.kl_weight or not self.training) and config.quantizer == "gumbel" and not config.vqgan:
            kl = mean_kl(latents)
            sums["kl"] = mtf.reduce_sum(kl * weight)
            # The paper divides the whole bound by the number of pixel values, and a cell stands for this many.
            each += kl * batch["kl_weight"] / (config.n_channels * config.downsampling**2)
        if self.training and (config.perceptual_weight or config.discriminator_weight):
            made, judged = (kernels.apply(self._from_0_to_1, [x], image.shape.dims) for x in (y, judged))
            added, terms = sharpening.terms(config, made, judged, batch, self.dtype)
            each += added
            sums |= {name: mtf.reduce_sum(term * weight) for name, term in terms.items()}
        loss = mtf.reduce_sum(each * batch["share"])
        if config.usage_weight:
            usage = code_usage(latents, batch["share"])
            loss += usage_kl(usage, batch.get("usage", usage)) * config.usage_weight

        codes = mtf.Dimension("codes", config.num_tokens)
        sums["code_counts"] = kernels.apply(self._count_codes, [weight, tokens], [codes])
        if not self.training:
            squared = kernels.apply(_squared_error, [self.decode(tokens), image], examples, tf.float32)
            sums["squared_error"] = mtf.reduce_sum(squared * weight)
        return loss, sums

    def _count_codes(self, weight: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        counts = tf.broadcast_to(weight[:, None, None], tokens.shape)
        return tf.math.unsorted_segment_sum(counts, tokens, self.config.num_tokens)
