"""Rotary positions (Su and others, 2021). A head's pairs of channels take turns: row, column, word, and none.

Words lie in no row or column, and cells at no place in the text, so a longer text or a larger grid moves nothing.
"""

import math

import numpy as np

from mesh_dalle.models.ops import kernels
from mesh_dalle.runtime.compat import mtf, tf

_FASTEST, _RANGE = math.pi / 2, 64  # radians a step, and how many times slower the pairs get


def turns(positions: mtf.Tensor, head_size: mtf.Dimension, text: int, width: int) -> mtf.Tensor:
    """Each pair's cosine and sine, for `positions` [length] or [batch, length] of the text and then of the image."""
    speeds = (_FASTEST * _RANGE ** -np.linspace(0, 1, head_size.size // 8, endpoint=False)).astype(np.float32)

    def turns(positions: tf.Tensor) -> tf.Tensor:
        cell, is_cell = positions - text, tf.cast(positions >= text, tf.int32)
        places = [
            (cell // width + 1) * is_cell,
            (cell % width + 1) * is_cell,
            (positions + 1) * (1 - is_cell),
            cell * 0,
        ]
        angles = tf.cast(tf.stack(places, -1), tf.float32)[..., None, :] * speeds[:, None]
        return tf.reshape(tf.stack([tf.cos(angles), tf.sin(angles)], -1), [*positions.shape, head_size.size])

    return kernels.apply(turns, [positions], [*positions.shape.dims, head_size], tf.float32)


def _turned(x: tf.Tensor, turns: tf.Tensor, *, back: bool) -> tf.Tensor:
    turns = tf.reshape(turns, [-1, 1, x.shape[2:].num_elements() // 2, 2])  # shared by the heads, and maybe the batch
    pairs = tf.reshape(x, [turns.shape[0], -1, *turns.shape[2:]])
    if x.dtype == tf.float32 and not kernels.compiled():  # as complex numbers, it is a single pass over memory
        by = tf.bitcast(turns * [1, -1] if back else turns, tf.complex64)
        return tf.reshape(tf.bitcast(tf.bitcast(pairs, tf.complex64) * by, tf.float32), x.shape)
    cosines, sines = tf.repeat(turns[..., :1], 2, 3), turns[..., 1:] * ([1, -1] if back else [-1, 1])
    pairs = tf.cast(pairs, tf.float32)
    return tf.reshape(tf.cast(pairs * cosines + tf.reverse(pairs, [3]) * sines, x.dtype), x.shape)


def rotate(x: mtf.Tensor, turns: mtf.Tensor) -> mtf.Tensor:
    """Of [batch, heads, length, head size]."""

    def rotate(x: tf.Tensor, turns: tf.Tensor) -> tuple[tf.Tensor, kernels.Backward]:
        return _turned(x, turns, back=False), lambda dy: (_turned(dy, turns, back=True), None)

    return kernels.custom(rotate, [x, turns], (x.shape.dims, x.dtype))[0]
