"""From what callers have, to the arrays that a model takes."""

import os
from typing import Any

import numpy as np
from PIL import Image

from mesh_dalle.config import arguments
from mesh_dalle.config.validation import checked
from mesh_dalle.datasets.build.images import IDENTIFYING_SIZE, BadImage, Decoded, opened, parse_colour
from mesh_dalle.datasets.pixels import pil_image
from mesh_dalle.errors import UserError
from mesh_dalle.runs.stored_model import StoredModel

Picture = arguments.Path | Image.Image | np.ndarray | Decoded
_ANY_SIZE = (str, os.PathLike, Image.Image)


def integers(name: str, given: Any, shape: list[int], limit: int) -> np.ndarray:
    wanted = f"{name} must be integers of shape {['N', *shape]}"
    try:
        array = np.asarray(given)
    except ValueError:
        raise UserError(f"{wanted}, but its items differ in shape.") from None
    if list(array.shape[1:]) != shape or not len(array) or array.dtype.kind not in "iu":
        raise UserError(f"{wanted}, not {array.dtype} {list(array.shape)}.")
    if array.min() < 0 or array.max() >= limit:
        raise UserError(f"{name} must lie from 0 to {limit - 1}, not from {array.min()} to {array.max()}.")
    return array


def decoded(name: str, picture: Any, model: StoredModel) -> Decoded:
    """From a path, a PIL image, or one array of any size."""
    if isinstance(picture, Decoded):
        return picture
    side = max(*model.vae.config.dataset.size, IDENTIFYING_SIZE)
    if isinstance(picture, np.ndarray):
        array = np.atleast_3d(picture * np.uint8(255) if picture.dtype == bool else picture)
        if picture.ndim not in (2, 3) or array.shape[2] not in (1, 3, 4) or array.dtype != np.uint8 or not array.size:
            found = f"{picture.dtype} {list(picture.shape)}"
            raise UserError(f"{name} must be uint8 [height, width], with 1, 3 or 4 channels if any, not {found}.")
        picture = pil_image(array)
    try:
        if isinstance(picture, Image.Image):
            return Decoded(picture, side)
        return opened(checked("the image", picture, arguments.Path), side)
    except (BadImage, UserError) as error:
        raise UserError(f"{name}: {error}") from error


def fitted(picture: Decoded, model: StoredModel) -> np.ndarray:
    """As `build-dataset` stored the model's training images."""
    config, how = model.vae.config, model.preparation
    background = None if config.n_channels == 4 else parse_colour(how.background)
    found = picture.fitted(config.dataset.size, how.fit, background, how.resample)
    return found if config.n_channels > 1 else np.asarray(Image.fromarray(found).convert("L"))[..., None]


def pixels(name: str, given: Any, model: StoredModel) -> np.ndarray:
    """uint8 [N, height, width, channels]. Arrays must have that shape already, since their axes could mean anything."""
    if not hasattr(given, "shape"):
        items = [given] if isinstance(given, _ANY_SIZE) else arguments.listed(given)
        given = [fitted(decoded(name, x, model), model) if isinstance(x, _ANY_SIZE) else x for x in items]
    size, channels = model.vae.config.dataset.size, model.vae.config.n_channels
    return integers(name, given, [*size, channels], 256).astype(np.uint8)
