"""The terms that a VAE's loss can add against blur, on pixels from 0 to 1."""

from mesh_dalle.config.networks.layers import Role
from mesh_dalle.config.networks.side_networks import discriminator
from mesh_dalle.config.schema import VaeConfig
from mesh_dalle.models.ops import alpha, kernels, noise
from mesh_dalle.models.ops.kernels import Batch
from mesh_dalle.models.ops.network import Network
from mesh_dalle.models.pretrained import resnet
from mesh_dalle.runtime.compat import mtf, tf

_SHIFTS = 8  # the discriminator's stride


def shifted(image: tf.Tensor, noise_keys: tf.Tensor) -> tf.Tensor:
    """Moves each image by a few pixels, and repeats its edge.

    A strided network that always meets the decoder's cells at the same offset is satisfied by a grid pattern.
    """
    shifts = tf.cast(noise.uniform(noise_keys, tf.range(2)) * _SHIFTS, tf.int32) - _SHIFTS // 2
    rows, columns = (
        tf.one_hot(tf.clip_by_value(shifts[:, axis, None] + tf.range(side), 0, side - 1), side)
        for axis, side in enumerate(image.shape[1:3])
    )
    return tf.einsum("bjw,biwc->bijc", columns, tf.einsum("bih,bhwc->biwc", rows, image))


def balanced(y: mtf.Tensor, weight: float) -> list[mtf.Tensor]:
    """Two copies. For each image, the second's gradient is rescaled to `weight` times the length of the first's.

    A discriminator's gradient grows as it learns, while the others shrink. At a fixed weight it ends by drowning them.
    """

    def balance(y: tf.Tensor) -> tuple[list[tf.Tensor], kernels.Backward]:
        def backward(first: tf.Tensor, second: tf.Tensor) -> list[tf.Tensor]:
            length = tf.sqrt(tf.reduce_sum(tf.square(first), [1, 2, 3], keepdims=True))
            return [first + tf.math.l2_normalize(second, [1, 2, 3], epsilon=1e-30) * (length * weight)]

        return [y, y], backward

    return kernels.custom(balance, [y], *[(y.shape.dims, y.dtype)] * 2)


@kernels.on_slices
def _leaky_relu(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.leaky_relu(x, 0.2)


def _adversarial_losses(config: VaeConfig, made: mtf.Tensor, real: mtf.Tensor, dtype: tf.DType) -> list[mtf.Tensor]:
    """For each image, the VAE's loss and the discriminator's hinge loss. Each trains only its own player."""

    def scores(image: mtf.Tensor, *, stop_gradient: bool = False) -> mtf.Tensor:
        net = Network(image.mesh, Role.DISCRIMINATOR, dtype, _leaky_relu, config.seed, stop_gradient=stop_gradient)
        return discriminator(net, mtf.cast(image * 2 - 1, dtype), config.discriminator_channels)

    hinges = mtf.relu(1 - scores(real)) + mtf.relu(1 + scores(mtf.stop_gradient(made)))
    fooled, examples = scores(made, stop_gradient=True), made.shape.dims[:1]
    return [-mtf.reduce_mean(fooled, output_shape=examples), mtf.reduce_mean(hinges, output_shape=examples)]


def terms(
    config: VaeConfig, made: mtf.Tensor, judged: mtf.Tensor, batch: Batch, dtype: tf.DType
) -> tuple[mtf.Tensor, Batch]:
    """What each image's loss gains, and its parts. `judged` is the copy of `made` that the discriminator sees."""
    real, examples = mtf.cast(batch["image"], tf.float32) / 255, made.shape.dims[:1]
    total, parts = mtf.zeros(made.mesh, examples), {}

    def moved(image: mtf.Tensor) -> mtf.Tensor:
        return kernels.apply(
            shifted, [kernels.apply(alpha.premultiplied, [image]), noise.Noise(batch["noise"]).rows("shift")]
        )

    if config.perceptual_weight:
        parts["perceptual_loss"] = resnet.perceptual_distance(moved(made), moved(real), dtype)
        total += parts["perceptual_loss"] * config.perceptual_weight
    if config.discriminator_weight:
        ours, theirs = _adversarial_losses(config, moved(judged), moved(real), dtype)
        parts |= {"adversarial_loss": ours, "discriminator_loss": theirs}
        both = (ours + theirs) * batch["adversarial"]
        total += both - mtf.stop_gradient(both)  # their gradients, and nothing to the value
    return total, parts
