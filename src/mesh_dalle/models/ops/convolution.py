"""Image layers, on tensors of shape [batch, height, width, channels]. Only the batch may be split."""

from mesh_dalle.config.networks.layers import image_dims, size_of
from mesh_dalle.models.ops import kernels, layers
from mesh_dalle.runtime.compat import mtf, tf

_NORM_EPSILON = 1e-6


def convolution(x: mtf.Tensor, kernel: mtf.Tensor, bias: mtf.Tensor, stride: int, centred: bool) -> mtf.Tensor:
    size, _, _, channels = kernel.shape.to_integer_list
    padding = [[0, 0], *[[size // 2] * 2] * 2, [0, 0]] if centred and stride > 1 else "SAME"

    def convolution(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        kernel, bias = tf.cast(kernel, x.dtype), tf.cast(bias, x.dtype)
        if size == stride == 1:  # on a CPU, the matrix product and its gradients are the faster kernels
            y = tf.nn.bias_add(tf.matmul(layers.matrix(x), layers.matrix(kernel)), bias)
            return tf.reshape(y, [*x.shape[:3], channels])
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, padding), bias)

    dims = image_dims(x.shape[0], size_of(x).shrunk(stride), channels)
    return kernels.apply(convolution, [x, kernel, bias], dims)


def transposed_convolution(x: mtf.Tensor, kernel: mtf.Tensor, bias: mtf.Tensor, stride: int) -> mtf.Tensor:
    size, channels = size_of(x).enlarged(stride), bias.size

    def transposed_convolution(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        y = tf.nn.conv2d_transpose(x, tf.cast(kernel, x.dtype), [x.shape[0], *size, channels], stride)
        return tf.nn.bias_add(y, tf.cast(bias, x.dtype))

    return kernels.apply(transposed_convolution, [x, kernel, bias], image_dims(x.shape[0], size, channels))


def group_norm(x: mtf.Tensor, gain: mtf.Tensor, bias: mtf.Tensor, groups: int) -> mtf.Tensor:
    def group_norm(x: tf.Tensor, gain: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        grouped = tf.reshape(tf.cast(x, tf.float32), [x.shape[0], -1, groups, x.shape[3] // groups])
        mean, variance = tf.nn.moments(grouped, [1, 3], keepdims=True)
        unit = tf.reshape((grouped - mean) * tf.rsqrt(variance + _NORM_EPSILON), x.shape)
        return tf.cast(unit * gain + bias, x.dtype)

    return kernels.apply(group_norm, [x, gain, bias])


@kernels.on_slices
def attend_in_image(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    """One head, among all of an image's cells."""
    shape = q.shape
    q, k, v = (tf.reshape(x, [shape[0], -1, shape[3]]) for x in (q, k, v))
    weights = tf.nn.softmax(tf.cast(tf.matmul(q, k, transpose_b=True), tf.float32) * shape[3] ** -0.5)
    return tf.reshape(tf.matmul(tf.cast(weights, v.dtype), v), shape)


def max_pool(x: mtf.Tensor, stride: int, overlap: int = 0) -> mtf.Tensor:
    """Windows that overlap reach past the edge, where they find zeros. So `x` must then not be negative."""

    def max_pool(x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(x, [[0, 0], *[[overlap] * 2] * 2, [0, 0]]) if overlap else x
        return tf.nn.max_pool2d(padded, stride + overlap, stride, "VALID")

    dims = image_dims(x.shape[0], size_of(x).shrunk(stride), x.shape[3].size)
    return x if stride == 1 else kernels.apply(max_pool, [x], dims)


def repeat_pixels(x: mtf.Tensor, factor: int) -> mtf.Tensor:
    size, channels = size_of(x), x.shape[3].size

    def repeat(x: tf.Tensor) -> tuple[tf.Tensor, kernels.Backward]:
        blocks = [x.shape[0], size.height, factor, size.width, factor, channels]
        y = tf.broadcast_to(x[:, :, None, :, None], blocks)
        y = tf.reshape(y, [x.shape[0], *size.enlarged(factor), channels])
        return y, lambda dy: [tf.reduce_sum(tf.reshape(dy, blocks), [2, 4])]

    dims = image_dims(x.shape[0], size.enlarged(factor), channels)
    return x if factor == 1 else kernels.custom(repeat, [x], (dims, x.dtype))[0]


def space_to_depth(x: mtf.Tensor, factor: int) -> mtf.Tensor:
    def space_to_depth(x: tf.Tensor) -> tf.Tensor:
        return tf.nn.space_to_depth(x, factor)

    dims = image_dims(x.shape[0], size_of(x).shrunk(factor), x.shape[3].size * factor**2)
    return x if factor == 1 else kernels.apply(space_to_depth, [x], dims)


def depth_to_space(x: mtf.Tensor, factor: int) -> mtf.Tensor:
    def depth_to_space(x: tf.Tensor) -> tf.Tensor:
        return tf.nn.depth_to_space(x, factor)

    dims = image_dims(x.shape[0], size_of(x).enlarged(factor), x.shape[3].size // factor**2)
    return x if factor == 1 else kernels.apply(depth_to_space, [x], dims)
