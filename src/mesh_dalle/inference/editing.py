"""What a drawing keeps of a given picture: its top rows, or all that lies outside a mask."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from mesh_dalle.config.extent import Extent
from mesh_dalle.config.sampling import NOT_GIVEN
from mesh_dalle.datasets.build.images import BLACK, Decoded
from mesh_dalle.errors import UserError
from mesh_dalle.inference import arrays
from mesh_dalle.inference.arrays import Picture
from mesh_dalle.runs.stored_model import StoredDalle
from mesh_dalle.runtime.console import warn

Encode = Callable[[np.ndarray], np.ndarray]
_HALF = 128
_COLOURFUL, _MOST_COLOURFUL = 48, 0.05  # the levels between a pixel's channels, and the share of a mask's pixels
_FILL_RADIUS = 3


class Kept(NamedTuple):
    tokens: np.ndarray  # the grid, with NOT_GIVEN in the cells to draw
    pixels: np.ndarray | None = None
    mask: np.ndarray | None = None  # [height, width]: where `pixels` make way

    def pasted_on(self, images: np.ndarray) -> np.ndarray:
        return (
            images if self.mask is None or self.pixels is None else np.where(self.mask[..., None], images, self.pixels)
        )


def primed(model: StoredDalle, encode: Encode, picture: Picture, rows: int | None) -> Kept:
    height = model.config.grid.height
    if rows is not None and not 0 < rows <= height:
        raise UserError(f"prime_rows is {rows}, but must lie from 1 to {height}.")
    tokens = encode(arrays.pixels("prime", [picture], model))[0].copy()
    tokens[rows or height // 2 :] = NOT_GIVEN
    return Kept(tokens)


def _painted(mask: Decoded, size: Extent) -> np.ndarray:
    if mask.size != size:
        raise UserError(f"The mask is {mask.size} pixels, but its image is {size}. Give them one size.")
    levels = mask.whole(mask.decoded_size, BLACK)
    if np.mean(np.ptp(levels, axis=2) > _COLOURFUL) > _MOST_COLOURFUL:
        raise UserError(
            "The mask is in colour. Paint it white where the picture should be redrawn, and black elsewhere."
        )
    if (brightest := levels.max()) < _HALF:
        raise UserError(f"The mask is empty: its brightest pixel has {brightest} of 255. Paint white what to redraw.")
    return np.asarray(levels.max(2) >= _HALF)


def _see_through(image: Decoded, model: StoredDalle) -> np.ndarray:
    if model.config.n_channels == 4:
        raise UserError("This model draws transparency, so clear pixels are part of its picture. Give a mask.")
    if (opacity := image.opacity()) is None or opacity.min() >= _HALF:
        raise UserError("Nothing is marked for redrawing. Give a mask, or make those pixels of the image transparent.")
    return opacity < _HALF


def _fitted_mask(marked: np.ndarray, model: StoredDalle) -> np.ndarray:
    """Each of the model's pixels that a marked one has any part in."""
    size, how = model.vae.config.dataset.size, model.preparation
    mask = Decoded(Image.fromarray(marked), max(size))
    is_enlarged = mask.identity().is_enlarged(size, how.fit)
    white = mask.fitted(size, how.fit, BLACK, "nearest" if is_enlarged else how.resample)[..., 0] > 0
    if not white.any():
        raise UserError(f"The mask is empty once the picture is cropped to {size}. Crop both to that shape first.")
    return white


def masked(model: StoredDalle, encode: Encode, picture: Picture, mask: Picture | None) -> Kept:
    """Every cell that the mask touches is drawn again."""
    image, grid = arrays.decoded("inpaint", picture, model), model.config.grid
    marked = _see_through(image, model) if mask is None else _painted(arrays.decoded("mask", mask, model), image.size)
    pixels, white = arrays.fitted(image, model), _fitted_mask(marked, model)
    is_drawn = white.reshape(grid.height, -1, grid.width, white.shape[1] // grid.width).any((1, 3))
    if not model.config.infill and (np.diff(is_drawn.ravel().astype(int)) < 0).any():
        warn(
            "this model was trained without `infill`, so it cannot see what lies below the mask or to the right of "
            "it. --best-of prefers the candidates that fit those parts."
        )
    # A token also depends on the cells around it. So that what is masked has no say, its surroundings spread over it.
    planes = cv2.split(pixels * (pixels[..., 3:] > 0) if pixels.shape[2] == 4 else pixels)
    filled = np.dstack([cv2.inpaint(x * ~white, white.astype(np.uint8), _FILL_RADIUS, cv2.INPAINT_NS) for x in planes])
    return Kept(np.where(is_drawn, NOT_GIVEN, encode(filled[None])[0]), pixels, white)
