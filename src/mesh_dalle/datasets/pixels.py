"""Pictures in NumPy: uint8 [..., height, width, channels], with 1 channel for grey, 3 for colour or 4 with alpha."""

import cv2
import numpy as np
from PIL import Image

from mesh_dalle.config.extent import Extent


def in_colour(images: np.ndarray, ground: np.ndarray | tuple[int, ...] | int = 255) -> np.ndarray:
    """With three channels. What is transparent is seen on `ground`."""
    if images.shape[-1] < 4:
        return images.repeat(3 // images.shape[-1], -1)
    opacity = images[..., 3:] / np.float32(255)
    return (images[..., :3] * opacity + (1 - opacity) * np.asarray(ground, np.float32)).round().astype(np.uint8)


def premultiplied(images: np.ndarray) -> np.ndarray:
    """As floats, in which colour counts as far as it shows."""
    values = images.astype(np.float32)
    if images.shape[-1] == 4:
        values[..., :3] *= values[..., 3:] / 255
    return values


def resized(image: np.ndarray, size: Extent) -> np.ndarray:
    """Of one picture, by the mean of each area."""
    return np.atleast_3d(cv2.resize(np.ascontiguousarray(image), size[::-1], interpolation=cv2.INTER_AREA))


def pil_image(image: np.ndarray) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
