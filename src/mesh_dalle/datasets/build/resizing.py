"""Crops, resizes and pads a picture whose pixels have four bytes. The fourth means nothing, unless it is said to."""

from typing import Literal

import cv2
import numpy as np

from mesh_dalle.config.extent import Extent

Resample = Literal["smooth", "nearest"]


def rgb(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)


def centre(pixels: np.ndarray, like: Extent = Extent(1, 1)) -> np.ndarray:  # noqa: B008
    """The largest part of that shape."""
    all_rows, all_columns = pixels.shape[:2]
    height = min(all_rows, max(1, round(all_columns * like.height / like.width)))
    width = min(all_columns, max(1, round(all_rows * like.width / like.height)))
    top, left = (all_rows - height) // 2, (all_columns - width) // 2
    return pixels[top : top + height, left : left + width]


def within(pixels: np.ndarray, size: Extent) -> Extent:
    """The largest that they can be in a frame of `size`, with their own shape."""
    frame, own = min(zip(size, pixels.shape, strict=False), key=lambda pair: pair[0] / pair[1])
    return Extent(*(max(1, round(length * frame / own)) for length in pixels.shape[:2]))


def padded(pixels: np.ndarray, size: Extent, colour: tuple[int, ...]) -> np.ndarray:
    (height, width, _), result = pixels.shape, np.full((*size, len(colour)), colour, np.uint8)
    top, left = (size.height - height) // 2, (size.width - width) // 2
    result[top : top + height, left : left + width] = pixels
    return result


def _filter(pixels: np.ndarray, size: Extent, resample: Resample) -> int:
    """Of OpenCV's filters only INTER_AREA is antialiased, and it is blocky when it enlarges."""
    if resample == "nearest":
        return cv2.INTER_NEAREST_EXACT
    return cv2.INTER_AREA if max(pixels.shape[:2]) >= max(size) else cv2.INTER_CUBIC


def opaque(pixels: np.ndarray, size: Extent, resample: Resample) -> np.ndarray:
    """Three channels come back."""
    if resample == "nearest" or not 1.4 < max(pixels.shape[:2]) / max(size) < 2:
        return cv2.resize(rgb(pixels), size[::-1], interpolation=_filter(pixels, size, resample))
    # Exact halving is vectorised: this detour has the same frequency response at half the cost.
    doubled = cv2.resize(pixels, size.enlarged(2)[::-1], interpolation=cv2.INTER_LINEAR)
    return rgb(cv2.resize(doubled, size[::-1], interpolation=cv2.INTER_AREA))


def transparent(pixels: np.ndarray, size: Extent, resample: Resample) -> np.ndarray:
    """The fourth byte is opacity. Each colour is weighted by it, so that a hidden one leaves no fringe."""
    how = _filter(pixels, size, resample)
    if resample == "nearest" or pixels.shape[:2] == size:
        return cv2.resize(pixels, size[::-1], interpolation=how)
    # A cubic's negative lobes need floats. A picture that shrinks may be huge, and 16 bits hold its products exactly.
    weighted: np.ndarray = pixels.astype(np.float32 if how == cv2.INTER_CUBIC else np.uint16)
    weighted[..., :3] *= pixels[..., 3:]
    weighted[..., 3] *= 255
    sums = cv2.resize(weighted, size[::-1], interpolation=how).astype(np.float32)
    opacity = sums[..., 3:] / 255
    return np.dstack([sums[..., :3] / np.maximum(opacity, 0.1), opacity]).round().clip(0, 255).astype(np.uint8)
