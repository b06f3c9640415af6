"""Transparency, on pixels from 0 to 1 whose fourth channel is their opacity. Other pixels pass through unchanged."""

from mesh_dalle.runtime.compat import tf

_NEARLY = 1 / 16


def weighted(x: tf.Tensor, by: tf.Tensor) -> tf.Tensor:
    """The colour channels of `x`, times the opacity of `by`."""
    return x * tf.concat([by[..., 3:]] * 3 + [tf.ones_like(by[..., 3:])], -1) if x.shape[-1] == 4 else x


def premultiplied(x: tf.Tensor) -> tf.Tensor:
    return weighted(x, x)


def cleaned(x: tf.Tensor) -> tf.Tensor:
    """A decoder is never exact, and a haze over a clear area shows on a dark ground. Clear pixels have no colour."""
    if x.shape[-1] != 4:
        return x
    opacity = x[..., 3:]
    snapped = tf.concat([x[..., :3], tf.where_v2(opacity > 1 - _NEARLY, 1.0, opacity)], -1)
    return snapped * tf.cast(opacity >= _NEARLY, x.dtype)
