"""From an image's own colour profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_SRGB = ImageCms.createProfile("sRGB")
_LEVELS = np.arange(0, 256, 17, dtype=np.uint8)
_PROBE = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), -1).reshape(1, -1, 3)
_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")
    except ImageCms.PyCMSError:  # a viewer shows a picture whose profile is broken
        return None
    if mode != "RGB":
        return transform
    moved = np.abs(np.asarray(transform.apply(Image.fromarray(_PROBE)), np.int16) - _PROBE).max()
    return transform if moved > 2 else None  # most profiles are some maker's sRGB


def transform_for(image: Image.Image, profile: object) -> ImageCms.ImageCmsTransform | None:
    """None if the pixels are sRGB already, or if the profile is for another kind of image."""
    if not isinstance(profile, bytes) or not (mode := _MODES.get(profile[16:20].decode("latin-1"))):
        return None
    own = "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    return _transform(profile, mode) if mode == own and image.mode != "LAB" else None


def in_srgb(image: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    converted = transform.apply(image.convert(transform.input_mode))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted
