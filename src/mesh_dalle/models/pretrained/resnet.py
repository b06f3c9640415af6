"""ResNet-18 (He and others, 2016) up to its third stage, frozen, and the perceptual loss in its features."""

import numpy as np

from mesh_dalle.config.extent import Extent
from mesh_dalle.config.networks.layers import Layers, Role, image_dims, one_image, size_of
from mesh_dalle.config.networks.side_networks import resnet
from mesh_dalle.models.ops import kernels
from mesh_dalle.models.ops.network import Network
from mesh_dalle.models.pretrained.files import ModelFiles, Named
from mesh_dalle.runtime.compat import mtf, tf

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_BATCH_NORM_EPSILON = 1e-5


def features(image: mtf.Tensor, dtype: tf.DType) -> list[mtf.Tensor]:
    """Of pixels from 0 to 1. Transparent ones come premultiplied, and are seen on white."""

    def standardise(x: tf.Tensor) -> tf.Tensor:
        x = x[..., :3] + (1 - x[..., 3:]) if x.shape[-1] == 4 else x
        return tf.cast((x - _MEAN) / _DEVIATION, dtype)  # which turns grey into three channels

    x = kernels.apply(standardise, [image], image_dims(image.shape[0], size_of(image), 3), dtype)
    return resnet(Network(image.mesh, Role.PERCEPTUAL, dtype), x)


def _direction_distance(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    a, b = (tf.math.l2_normalize(tf.cast(x, tf.float32), -1, epsilon=1e-4) for x in (a, b))
    return tf.reduce_mean(tf.reduce_sum(tf.square(a - b), -1), [1, 2])


def perceptual_distance(made: mtf.Tensor, real: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """[batch]. LPIPS (Zhang and others, 2018) with equal weights for all channels and layers."""
    pairs = zip(features(made, dtype), features(real, dtype), strict=True)
    distances = [kernels.apply(_direction_distance, pair, made.shape.dims[:1], tf.float32) for pair in pairs]
    return sum(distances[1:], distances[0]) / len(distances)


def read_weights(name: str) -> Named:
    def convert(ours: str) -> np.ndarray:
        _, layer, part = ours.split("/")
        norm = layer.replace("conv", "bn").replace("downsample.0", "downsample.1")
        scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + _BATCH_NORM_EPSILON)
        if part == "kernel":
            return tensors[f"{layer}.weight"] * scale
        return tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale

    files = ModelFiles(name, "perceptual_model")
    keys = files.config()
    statistics = [tuple(keys.get("pretrained_cfg", {}).get(key, ())) for key in ("mean", "std")]
    if keys.get("architecture") != "resnet18" or statistics != [_MEAN, _DEVIATION]:
        raise files.refusal("only timm's resnet18 with ImageNet's pixel statistics is implemented.")
    tensors = files.tensors("model")
    resnet(net := Layers(Role.PERCEPTUAL), one_image(Extent(32, 32), 3))
    return tensors.checked(net.shapes(), convert)
