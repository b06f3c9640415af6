"""Causal attention over text then image positions: dense, row, column or convolutional.

Scores are only computed in tiles that the mask can reach. Tensors are [batch, heads, positions, head size].
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from mesh_dalle.config.extent import Extent
from mesh_dalle.config.schema import AttentionKind
from mesh_dalle.models.ops import kernels, noise
from mesh_dalle.models.ops.layers import reshape
from mesh_dalle.models.ops.output import MASKED
from mesh_dalle.runtime.compat import mtf, tf

# Smaller tiles waste less above the diagonal, and copy the keys more often.
QUERIES_PER_TILE = 256

Pair = tuple[tf.Tensor, tf.Tensor]
Gradients = Callable[[tf.Tensor], tuple[tf.Tensor, ...]]


@dataclass(frozen=True)
class Pattern:
    kind: AttentionKind
    text: int  # positions, which every later one sees
    grid: Extent
    conv_kernel: int

    @property
    def rows_back(self) -> int:
        """How many earlier rows of the grid a row or convolutional window touches."""
        height, width = self.grid
        return min(height - 1, 1 if self.kind == "row" else math.ceil(self.conv_kernel // 2 * (1 + 1 / width)))

    def visible(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """By position. Windows follow raster order, so they wrap around the image's sides. A key at -1 is padding."""
        distance, half, width = queries - keys, self.conv_kernel // 2, self.grid.width
        causal = (distance >= 0) & (keys >= 0)
        if self.kind == "dense":
            return causal
        if self.kind == "row":
            near = distance <= width
        elif self.kind == "column":
            near = tf.equal(distance % width, 0)
        else:
            near = (distance <= half * width + half) & ((distance + half) % width <= 2 * half)
        return causal & (near | (keys < self.text))


@dataclass(frozen=True)
class _Masks:
    pattern: Pattern
    dropout: float
    noise_keys: tf.Tensor | None  # [batch, heads, positions]

    def tile(self, queries: tf.Tensor, keys: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The bias for some positions' scores, and the dropout for their weights."""
        bias = tf.where_v2(self.pattern.visible(queries[:, None], keys), tf.zeros([], dtype), tf.cast(MASKED, dtype))
        if self.noise_keys is None:
            return bias, None
        return bias, noise.dropout_scale(tf.gather(self.noise_keys, queries, axis=2), keys, self.dropout, dtype)


def _like(x: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """Groups queries to match keys of shape [batch, heads, groups, keys, size]."""
    return x if keys.shape.rank == 4 else tf.reshape(x, [*keys.shape[:3], -1, x.shape[-1]])


def _ungrouped(x: tf.Tensor) -> tf.Tensor:
    return reshape(x, [*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1]])


def _dots(x: tf.Tensor, sets: Sequence[tf.Tensor]) -> tf.Tensor:
    parts = [_ungrouped(tf.matmul(_like(x, keys), keys, transpose_b=True)) for keys in sets]
    return parts[0] if len(parts) == 1 else tf.concat(parts, -1)


def _by_set(weights: tf.Tensor, sets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    parts = [weights] if len(sets) == 1 else tf.split(weights, [keys.shape[-2] for keys in sets], -1)
    return [_like(part, keys) for part, keys in zip(parts, sets, strict=True)]


def _mix(weights: Sequence[tf.Tensor], sets: Sequence[tf.Tensor]) -> tf.Tensor:
    return reduce(tf.add, [_ungrouped(tf.matmul(w, values)) for w, values in zip(weights, sets, strict=True)])


def _spread(weights: Sequence[tf.Tensor], x: tf.Tensor) -> list[tf.Tensor]:
    return [tf.matmul(w, _like(x, w), transpose_a=True) for w in weights]


def _softmax(scores: tf.Tensor) -> tf.Tensor:
    # oneDNN's kernel works in float32 inside; XLA has to be told to.
    if kernels.compiled():
        return tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32)), scores.dtype)
    return tf.nn.softmax(scores)


def _tile(
    q: tf.Tensor, ks: list[tf.Tensor], vs: list[tf.Tensor], bias: tf.Tensor, keep: tf.Tensor | None
) -> tuple[tf.Tensor, Gradients]:
    """One softmax over several sets of keys, each shared by all the queries or divided among groups of them."""
    weights = _softmax(_dots(q, ks) + bias)
    kept = _by_set(weights if keep is None else weights * keep, vs)
    out = _mix(kept, vs)

    def backward(d_out: tf.Tensor) -> tuple[tf.Tensor, ...]:
        d_weights = _dots(d_out, vs) if keep is None else _dots(d_out, vs) * keep
        # The softmax's gradient needs sum(weights * d_weights), which equals this far smaller sum.
        mean = tf.reduce_sum(tf.cast(d_out * out, tf.float32), -1, keepdims=True)
        d_scores = _by_set((d_weights - tf.cast(mean, out.dtype)) * weights, ks)
        return _mix(d_scores, ks), _spread(d_scores, q), _spread(kept, d_out)

    return out, backward


def _sum_of_prefixes(parts: list[tf.Tensor]) -> tf.Tensor:
    """Adds gradients for ever longer leading runs of positions."""

    def add(total: tf.Tensor, longer: tf.Tensor) -> tf.Tensor:
        return longer + tf.pad(total, [[0, 0], [0, 0], [0, longer.shape[2] - total.shape[2]], [0, 0]])

    return reduce(add, parts)


def _dense(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, masks: _Masks) -> tuple[tf.Tensor, Gradients]:
    """Each tile of queries sees the keys up to its own end, which skips the masked half of the square."""
    length = q.shape[2]
    # A TPU works in multiples of 128. Elsewhere, equal tiles waste the least.
    size = QUERIES_PER_TILE if kernels.compiled() else math.ceil(length / math.ceil(length / QUERIES_PER_TILE))
    spans = [(start, min(start + size, length)) for start in range(0, length, size)]
    tiles = [
        _tile(q[:, :, a:b], [k[:, :, :b]], [v[:, :, :b]], *masks.tile(tf.range(a, b), tf.range(b), q.dtype))
        for a, b in spans
    ]

    def backward(d_out: tf.Tensor) -> tuple[tf.Tensor, ...]:
        parts = [gradients(d_out[:, :, a:b]) for (a, b), (_, gradients) in zip(spans, tiles, strict=True)]
        dqs, dks, dvs = zip(*parts, strict=True)
        return tf.concat(dqs, 2), *(_sum_of_prefixes([sets[0] for sets in ds]) for ds in (dks, dvs))

    return tf.concat([out for out, _ in tiles], 2), backward


@dataclass(frozen=True)
class _Lines:
    """Regroups the image's positions so that each row or column of queries has its own short list of keys."""

    pattern: Pattern

    @property
    def _lines(self) -> tuple[int, int]:
        """How many there are, and their length."""
        height, width = self.pattern.grid
        return (width, height) if self.pattern.kind == "column" else (height, width)

    def _split(self, x: tf.Tensor, sides: tuple[int, int]) -> tf.Tensor:
        return tf.reshape(x, [*x.shape[:2], *sides, x.shape[-1]])

    def reorder(self, x: tf.Tensor, *, back: bool = False) -> tf.Tensor:
        """From raster order to line order."""
        if self.pattern.kind != "column":
            return x
        return _ungrouped(tf.transpose(self._split(x, self._lines if back else self.pattern.grid), [0, 1, 3, 2, 4]))

    def windows(self, x: tf.Tensor) -> tf.Tensor:
        lines = self._split(self.reorder(x), self._lines)
        if self.pattern.kind == "column":
            return lines
        back, rows = self.pattern.rows_back, self.pattern.grid.height
        padded = tf.pad(lines, [[0, 0], [0, 0], [back, 0], [0, 0], [0, 0]])
        return tf.concat([padded[:, :, first : first + rows] for first in range(back + 1)], 3)

    def windows_gradient(self, dx: tf.Tensor) -> tf.Tensor:
        if self.pattern.kind == "column":
            return self.reorder(_ungrouped(dx), back=True)
        parts = reversed(tf.split(dx, self.pattern.rows_back + 1, 3))
        moved = [tf.pad(p[:, :, up:], [[0, 0], [0, 0], [0, up], [0, 0], [0, 0]]) for up, p in enumerate(parts)]
        return _ungrouped(reduce(tf.add, moved))

    def positions(self) -> Pair:
        """Of the queries [cells] and of the keys that each is given [cells, text + window]."""
        text, cells = self.pattern.text, self.pattern.grid.area
        image = tf.reshape(tf.range(text, text + cells), [1, 1, -1, 1])
        window = tf.repeat(self.windows(image + 1)[0, 0, :, :, 0] - 1, self._lines[1], axis=0)
        return self.reorder(image)[0, 0, :, 0], tf.concat([tf.tile(tf.range(text)[None], [cells, 1]), window], 1)


def _sparse(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, masks: _Masks) -> tuple[tf.Tensor, Gradients]:
    text, lines = masks.pattern.text, _Lines(masks.pattern)
    (q_text, q_image), (k_text, k_image), (v_text, v_image) = (tf.split(x, [text, -1], 2) for x in (q, k, v))
    out_text, text_gradients = _dense(q_text, k_text, v_text, masks)
    ks, vs = [k_text, lines.windows(k_image)], [v_text, lines.windows(v_image)]
    out_image, image_gradients = _tile(lines.reorder(q_image), ks, vs, *masks.tile(*lines.positions(), q.dtype))

    def backward(d_out: tf.Tensor) -> tuple[tf.Tensor, ...]:
        dq_text, dk_text, dv_text = text_gradients(d_out[:, :, :text])
        dq_image, dks, dvs = image_gradients(lines.reorder(d_out[:, :, text:]))
        dk, dv = (
            tf.concat([from_text + shared, lines.windows_gradient(windows)], 2)
            for from_text, (shared, windows) in ((dk_text, dks), (dv_text, dvs))
        )
        return tf.concat([dq_text, lines.reorder(dq_image, back=True)], 2), dk, dv

    return tf.concat([out_text, lines.reorder(out_image, back=True)], 2), backward


def attend(
    q: mtf.Tensor,
    k: mtf.Tensor,
    v: mtf.Tensor,
    pattern: Pattern,
    dropout: float = 0.0,
    noise_keys: mtf.Tensor | None = None,
) -> mtf.Tensor:
    """Over the whole sequence, or over its text alone. Dropout takes keys of shape [batch, heads, positions]."""
    method = _dense if pattern.kind == "dense" or q.shape[2].size <= pattern.text else _sparse
    scale, fused = q.shape[-1].size ** -0.5, q.mesh.fused_attention

    def attention(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *keys: tf.Tensor) -> tuple[tf.Tensor, kernels.Backward]:
        if fused and pattern.kind == "dense":
            return fused(q, k, v)
        out, gradients = method(q * scale, k, v, _Masks(pattern, dropout, keys[0] if keys else None))

        def backward(d_out: tf.Tensor) -> list[tf.Tensor | None]:
            dq, dk, dv = gradients(d_out)
            return [dq * scale, dk, dv, *[None] * len(keys)]

        return out, backward

    inputs = [q, k, v] if noise_keys is None else [q, k, v, noise_keys]
    return kernels.custom(attention, inputs, (q.shape.dims, q.dtype))[0]
