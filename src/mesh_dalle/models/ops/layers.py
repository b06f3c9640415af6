"""The layers that both models use. Each works on the last dimensions of its input."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce

from mesh_dalle.models.ops import kernels
from mesh_dalle.runtime.compat import mtf, tf

_NORM_EPSILON = 1e-6
_FEW_ROWS = 32

relu = kernels.on_slices(tf.nn.relu)


def reshape(x: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Adds no operation when the shape is already right: one in between stops oneDNN fusing a product and a bias."""
    return x if x.shape == shape else tf.reshape(x, shape)


def matrix(x: tf.Tensor, column_axes: int = 1) -> tf.Tensor:
    sizes = x.shape.as_list()
    return reshape(x, [math.prod(sizes[:-column_axes]), math.prod(sizes[-column_axes:])])


def _for_few_rows(rows: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """The product that a sampler takes for each token. oneDNN repacks a right-hand matrix, so the weight goes left."""
    is_gathered_in_a_loop = weight.op._get_control_flow_context() is not None
    with nullcontext() if is_gathered_in_a_loop else tf.control_dependencies(None):  # once, outside any loop
        left = tf.transpose(tf.reshape(tf.cast(weight, rows.dtype), [rows.shape[1], -1]))
    return tf.transpose(tf.matmul(left, rows, transpose_b=True))


def _product(x: tf.Tensor, weight: tf.Tensor, input_dims: int) -> tuple[tf.Tensor, kernels.Backward]:
    rows, w = matrix(x, input_dims), matrix(tf.cast(weight, x.dtype), weight.shape.rank - input_dims)

    def backward(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        dy = reshape(dy, [rows.shape[0], w.shape[1]])
        dw = tf.cast(tf.matmul(rows, dy, transpose_a=True), weight.dtype)
        return reshape(tf.matmul(dy, w, transpose_b=True), x.shape), reshape(dw, weight.shape)

    y = _for_few_rows(rows, weight) if rows.shape[0] <= _FEW_ROWS and not kernels.compiled() else tf.matmul(rows, w)
    return reshape(y, [*x.shape[:-input_dims], *weight.shape[input_dims:]]), backward


def dense(x: mtf.Tensor, weight: mtf.Tensor, input_dims: int = 1) -> mtf.Tensor:
    """Contracts the last `input_dims` dimensions of `x` with the first ones of `weight`."""

    def dense(x: tf.Tensor, weight: tf.Tensor) -> tuple[tf.Tensor, kernels.Backward]:
        return _product(x, weight, input_dims)

    return kernels.custom(dense, [x, weight], (x.shape.dims[:-input_dims] + weight.shape.dims[input_dims:], x.dtype))[0]


def swap_heads(x: tf.Tensor) -> tf.Tensor:
    """Between [batch, length, heads, size] and [batch, heads, length, size]. For one position nothing moves."""
    batch, second, third, size = x.shape
    return tf.reshape(x, [batch, third, second, size]) if 1 in (second, third) else tf.transpose(x, [0, 2, 1, 3])


def to_heads(x: mtf.Tensor, weights: Sequence[mtf.Tensor]) -> list[mtf.Tensor]:
    """[batch, heads, length, size] for each weight. One operation, so the input's gradient crosses the mesh once."""

    def to_heads(x: tf.Tensor, *weights: tf.Tensor) -> tuple[list[tf.Tensor], kernels.Backward]:
        # Separate products spare the copies that split a joint result. With few heads on a device, reading the wide
        # input only once saves more.
        joint = kernels.compiled() and len(weights) * weights[0].shape[1:].num_elements() < x.shape[-1]
        parts = len(weights) if joint else 1
        ys, backwards = zip(*(_product(x, w, 1) for w in ([tf.concat(weights, 1)] if joint else weights)), strict=True)

        def backward(*dys: tf.Tensor) -> list[tf.Tensor]:
            given = [tf.concat(dys, 1)] if joint else dys
            dxs, dws = zip(*(back(swap_heads(dy)) for back, dy in zip(backwards, given, strict=True)), strict=True)
            return [reduce(tf.add, dxs), *(part for dw in dws for part in tf.split(dw, parts, 1))]

        return [part for y in ys for part in tf.split(swap_heads(y), parts, 1)], backward

    (batch, length, _), (_, heads, size) = x.shape.dims, weights[0].shape.dims
    return kernels.custom(to_heads, [x, *weights], *[([batch, heads, length, size], x.dtype)] * len(weights))


def merge_heads(x: mtf.Tensor) -> mtf.Tensor:
    batch, heads, length, size = x.shape.dims
    return kernels.apply(swap_heads, [x], [batch, length, heads, size])


def rms_norm(x: mtf.Tensor, gain: mtf.Tensor) -> mtf.Tensor:
    """In two operations, because a layout may split the dimension that the mean is taken over."""
    width = x.shape[-1].size

    def squares(x: tf.Tensor) -> tuple[tf.Tensor, kernels.Backward]:
        total = tf.reduce_sum(tf.square(tf.cast(x, tf.float32)), -1)
        return total, lambda dy: [x * tf.cast(2 * dy, x.dtype)[..., None]]

    def normalise(x: tf.Tensor, total: tf.Tensor, gain: tf.Tensor) -> tuple[tf.Tensor, kernels.Backward]:
        scale = tf.rsqrt(total / width + _NORM_EPSILON)
        row_scale, column_scale = tf.cast(scale, x.dtype)[..., None], tf.cast(gain, x.dtype)

        def backward(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
            product = tf.cast(dy * x, tf.float32) * scale[..., None]
            d_total = tf.reduce_sum(product * gain, -1) * tf.square(scale) * (-0.5 / width)
            return dy * column_scale * row_scale, d_total, tf.reduce_sum(product, list(range(x.shape.rank - 1)))

        return x * row_scale * column_scale, backward

    (total,) = kernels.custom(squares, [x], (x.shape.dims[:-1], tf.float32))
    return kernels.custom(normalise, [x, total, gain], (x.shape.dims, x.dtype))[0]


def squared_relu(x: mtf.Tensor) -> mtf.Tensor:
    def squared_relu(x: tf.Tensor) -> tuple[tf.Tensor, kernels.Backward]:
        positive = tf.nn.relu(x)
        y = tf.square(positive)

        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            if kernels.compiled():
                return [dy * positive * 2]
            # The next layer keeps `y` anyway, so taking its root, once it is needed, halves what is stored.
            with tf.control_dependencies([dy]):
                return [dy * tf.sqrt(y) * 2]

        return y, backward

    return kernels.custom(squared_relu, [x], (x.shape.dims, x.dtype))[0]


def place_in_slice(ids: tf.Tensor, slice_ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Where each id lies in this device's part of a vocabulary, and whether it lies there at all."""
    index = ids - slice_ids[0]
    clipped = tf.clip_by_value(index, 0, slice_ids.shape[0] - 1)
    return clipped, tf.equal(index, clipped)


def embed(ids: mtf.Tensor, table: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """A true gather; `mtf.gather` multiplies by a one-hot matrix, which costs as much as an output layer."""

    def embed(ids: tf.Tensor, table: tf.Tensor, slice_ids: tf.Tensor) -> tuple[tf.Tensor, kernels.Backward]:
        index, here = place_in_slice(ids, slice_ids)
        mask = tf.cast(here, dtype)[..., None]

        def backward(dy: tf.Tensor) -> tuple[tf.Tensor | None, ...]:
            return None, tf.math.unsorted_segment_sum(tf.cast(dy * mask, table.dtype), index, table.shape[0]), None

        return tf.cast(tf.gather(table, index), dtype) * mask, backward

    rows, width = table.shape.dims
    inputs = [ids, table, mtf.range(ids.mesh, rows, tf.int32)]
    return kernels.custom(embed, inputs, ([*ids.shape.dims, width], dtype))[0]
