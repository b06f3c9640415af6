"""The order in which a model that inpaints takes an image's cells: the given ones, and then those that it draws.

Both runs are in raster order or, if the cells to draw lie mostly before the given ones, in its reverse. So drawing
starts beside what is given. With nothing given, or only the top rows, the order is the usual one.
"""

from mesh_dalle.config.extent import Extent
from mesh_dalle.models.ops import kernels, noise
from mesh_dalle.runtime.compat import tf

_OVERHANG = 0.5  # of a side, so that many rectangles reach an edge
_AROUND = 0.2  # the share of rectangles that are kept, while all around them is drawn
BLANK_SHARE = 0.5  # of these examples' captions. A caption often tells so much that the given cells go unread.


def order_of(is_drawn: tf.Tensor) -> tf.Tensor:
    """[batch, cells]: the cell at each place of the sequence."""
    cells, drawn = is_drawn.shape[1], tf.cast(is_drawn, tf.int32)
    is_reversed = tf.reduce_sum(drawn * (2 * tf.range(cells) - (cells - 1)), 1, keepdims=True) < 0

    def turned(x: tf.Tensor) -> tf.Tensor:
        return tf.where_v2(is_reversed, cells - 1 - x, x)

    return turned(tf.sort(turned(tf.range(cells)) + cells * drawn) % cells)


def rectangles(noise_keys: tf.Tensor, rate: float, grid: Extent) -> tf.Tensor:
    """[batch, cells]: the cells to draw last, in a share of the images."""
    draws = noise.uniform(noise_keys, tf.range(6))

    def span(ends: tf.Tensor, side: int) -> tf.Tensor:
        ends, lines = tf.cast(tf.floor((ends * (1 + 2 * _OVERHANG) - _OVERHANG) * side), tf.int32), tf.range(side)
        ends = tf.clip_by_value(ends, 0, side - 1)
        return (lines >= tf.minimum(ends[:, :1], ends[:, 1:])) & (lines <= tf.maximum(ends[:, :1], ends[:, 1:]))

    inside = span(draws[:, :2], grid.height)[:, :, None] & span(draws[:, 2:4], grid.width)[:, None]
    return tf.not_equal(tf.reshape(inside, [-1, grid.area]), draws[:, 4:5] < _AROUND) & (draws[:, 5:] < rate)


@kernels.on_slices
def random_order(tokens: tf.Tensor, noise_keys: tf.Tensor, rate: float, grid: Extent) -> tf.Tensor:
    return order_of(rectangles(noise_keys, rate, grid))


@kernels.on_slices
def blank_some(text: tf.Tensor, order: tf.Tensor, noise_keys: tf.Tensor, padding_id: int) -> tf.Tensor:
    is_reordered = tf.reduce_any(tf.not_equal(order, tf.range(order.shape[1])), 1, keepdims=True)
    return tf.where_v2(is_reordered & (noise.uniform(noise_keys, tf.range(1)) < BLANK_SHARE), padding_id, text)


@kernels.on_slices
def in_order(tokens: tf.Tensor, order: tf.Tensor) -> tf.Tensor:
    return tf.gather(tokens, order, batch_dims=1)


@kernels.on_slices
def in_raster_order(tokens: tf.Tensor, order: tf.Tensor) -> tf.Tensor:
    return tf.gather(tokens, tf.argsort(order), batch_dims=1)


@kernels.on_slices
def with_origin(
    x: tf.Tensor, origin: tf.Tensor, steps: tf.Tensor, cells: tf.Tensor, before: tf.Tensor, channels: tf.Tensor
) -> tf.Tensor:
    """An input is the token of the cell `before`, with the place of the cell to predict. Where those two are not
    neighbours, it also gets the token's own place, `origin`, with every other sign turned to tell the two apart.
    """
    jumps = tf.cast(tf.not_equal(cells, before + 1) & (steps > 0), x.dtype)
    return x + origin * (jumps[..., None] * tf.cast(channels % 2 * 2 - 1, x.dtype))
