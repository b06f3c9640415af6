"""The sampler's keys and values, as [pages, batch, heads, positions in a page, head size].

Reading the cache is half of a token's cost. Pages come first so that those in use are a slice that needs no copy.
"""

import math

from mesh_dalle.models.ops import kernels
from mesh_dalle.models.ops.attention import Pattern
from mesh_dalle.models.ops.output import masked
from mesh_dalle.runtime.compat import mtf, tf, xla_ops

PAGE = 64


def start(text: mtf.Tensor, positions: int) -> mtf.Tensor:
    """Room for `positions`, of which the first hold the text's keys or values."""
    pages = mtf.Dimension("pages", math.ceil(positions / PAGE))
    page = mtf.Dimension("page", math.ceil(positions / pages.size))

    def paged(x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(x, [[0, 0], [0, 0], [0, pages.size * page.size - x.shape[2]], [0, 0]])
        return tf.transpose(tf.reshape(padded, [*x.shape[:2], pages.size, page.size, -1]), [2, 0, 1, 3, 4])

    batch, heads, _, size = text.shape.dims
    return kernels.apply(paged, [text], [pages, batch, heads, page, size])


def write(cache: mtf.Tensor, new: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
    """Stores one position's keys or values, in place."""

    def write(cache: tf.Tensor, new: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
        _, batch, heads, page, size = cache.shape
        number, place = position // page, position % page
        if kernels.compiled():
            updated = xla_ops.xla_dynamic_update_slice(cache, new[None], [number, 0, 0, place, 0])
            return tf.ensure_shape(updated, cache.shape)
        # A scatter would copy the whole cache. This overwrites its input, which nothing reads any more.
        rows = tf.range(batch * heads) * page + (number * (batch * heads * page) + place)
        flat = tf.raw_ops.InplaceUpdate(x=tf.reshape(cache, [-1, size]), i=rows, v=tf.reshape(new, [-1, size]))
        return tf.reshape(flat, cache.shape)

    return kernels.apply(write, [cache, new, position])


def attend(q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor, position: mtf.Tensor, pattern: Pattern) -> mtf.Tensor:
    """For the one query at `position`."""

    def cached_attention(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
        pages, _, _, page, size = k.shape
        keys = tf.reshape(tf.range(pages * page), [pages, 1, 1, 1, page])
        q = q[None] * size**-0.5
        if kernels.compiled():  # with one query for all the pages, XLA would copy the keys into another order
            q = tf.broadcast_to(q, [pages, *q.shape[1:]])
        else:  # shapes may vary
            used = position // page + 1
            k, v, keys = k[:used], v[:used], keys[:used]
        scores = tf.cast(tf.matmul(q, k, transpose_b=True), tf.float32)
        scores = masked(scores, pattern.visible(position, keys))
        weights = tf.exp(scores - tf.reduce_max(scores, [0, 4], keepdims=True))
        mixed = tf.reduce_sum(tf.cast(tf.matmul(tf.cast(weights, v.dtype), v), tf.float32), 0)
        return tf.cast(mixed / tf.reduce_sum(weights, [0, 4])[..., None], q.dtype)

    return kernels.apply(cached_attention, [q, k, v, position])
