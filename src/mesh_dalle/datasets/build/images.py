"""Image files to 8-bit pictures of one size, as a viewer shows them."""

import io
import math
import re
import struct
import warnings
from contextlib import suppress
from functools import cache, partial
from typing import Literal

import cv2
import numpy as np
import pillow_heif
from PIL import Image, ImageColor, PngImagePlugin, UnidentifiedImageError

from mesh_dalle import storage
from mesh_dalle.config.extent import Extent, Spelt
from mesh_dalle.datasets.build import identity, profiles, resizing, salvage
from mesh_dalle.datasets.build.resizing import Resample, centre, rgb
from mesh_dalle.datasets.build.sources.rows import IN_LFS, LFS_POINTER
from mesh_dalle.errors import UserError, is_out_of_memory

MAX_PIXELS = 175_000_000  # just under the point where Pillow itself refuses
IDENTIFYING_SIZE = 256  # a JPEG is identified as it decodes for this size, whatever size is stored
WHITE, BLACK = (255, 255, 255), (0, 0, 0)

Colour = tuple[int, int, int]
Fit = Literal["crop", "pad"]
Loaded = tuple[Image.Image, tuple[int, int]]  # with its sides in the file

# Naming them keeps out the formats that Pillow hands to other programs, such as PostScript.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "TIFF", "PPM", "JPEG2000", "HEIF")
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 95)
_OTHER_FILES = {
    rb"\A.{0,1000}<svg[\s>]": ("unsupported format", "an SVG drawing: convert it to PNG"),
    rb"\A(\xff\x0a|....JXL )": ("unsupported format", "JPEG XL: convert it to PNG"),
    rb"\A" + LFS_POINTER: IN_LFS,
}
_EXIF_ORIENTATION = 0x0112
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # which also bounds a colour profile, and a printer's can pass the usual 1 MiB


class BadImage(Exception):
    """`reason` is one of a few phrases, for counting; `detail` is about this file."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason, self.detail = reason, detail


@cache
def parse_colour(text: str) -> Colour:
    """It drops any transparency, which a stored dataset's recipe may have."""
    red, green, blue = ImageColor.getrgb(text)[:3]
    return red, green, blue


def check_background(text: str) -> None:
    remedy = "Give a name such as black, or '#rrggbb' in quotes."
    try:
        levels = ImageColor.getrgb(text)
    except ValueError as error:
        raise UserError(f"--background {text!r} is not a colour. {remedy}") from error
    if not 0 <= min(levels) <= max(levels) <= 255:
        raise UserError(f"--background {text!r} is not a colour: each level must be from 0 to 255. {remedy}")
    if min(levels[3:], default=255) < 255:
        raise UserError(f"--background {text!r} is transparent. To keep transparency, pass --transparent. {remedy}")


class Decoded:
    """An upright 8-bit picture, with enough pixels for a square of `size`. Raises BadImage."""

    def __init__(self, file: bytes | Image.Image, size: int) -> None:
        image, self._sides = _decode(file, size)
        self._transform = profiles.transform_for(image)
        if self._transform and (image.mode != "RGB" or image.has_transparency_data):
            image, self._transform = profiles.in_srgb(image, self._transform), None
        self._image = image.convert("RGBA") if image.has_transparency_data and image.mode != "RGBA" else image
        self._flattened = cache(partial(_flattened, self._image))

    @property
    def size(self) -> Extent:
        """In the file, once it is upright."""
        long, short = max(self._sides), min(self._sides)
        return Extent(long, short) if self._image.height > self._image.width else Extent(short, long)

    @property
    def decoded_size(self) -> Extent:
        """Less than `size`, for a large JPEG."""
        return Extent(self._image.height, self._image.width)

    def opacity(self) -> np.ndarray | None:
        """None if all of it is opaque."""
        alpha = self._image.getchannel("A") if self._image.mode == "RGBA" else None
        return None if alpha is None or alpha.getextrema() == (255, 255) else np.asarray(alpha)

    def is_reduced_below(self, size: int) -> bool:
        return min(self._image.size) < min(2 * size, *self._sides)

    def _in_srgb(self, pixels: np.ndarray) -> np.ndarray:
        """A plain RGB picture's colours are converted last, when it has the fewest."""
        return np.asarray(self._transform.apply(Image.fromarray(pixels))) if self._transform else pixels

    def identity(self) -> identity.Identity:
        planes = [rgb(self._flattened(WHITE))] + ([] if (opacity := self.opacity()) is None else [opacity])
        thumbnail = identity.thumbnail_of(centre(planes[0]))
        if planes[1:] and identity.is_blank(thumbnail):  # white on transparent
            thumbnail = identity.thumbnail_of(centre(rgb(self._flattened(BLACK))))
        return identity.Identity.of(planes, self.size, self._in_srgb(thumbnail))

    def fitted(self, size: Extent, fit: Fit, background: Colour | None, resample: Resample = "smooth") -> np.ndarray:
        """uint8 [height, width, 3]. With no background it keeps its transparency, as a fourth channel."""
        if fit == "crop":
            return self._resized(centre(self._on(background), size), size, background, resample)
        return resizing.padded(self.whole(size, background, resample), size, background or (0, 0, 0, 0))

    def whole(self, size: Extent, background: Colour | None, resample: Resample = "smooth") -> np.ndarray:
        """With its own shape, and as large as fits in `size`."""
        return self._resized(pixels := self._on(background), resizing.within(pixels, size), background, resample)

    def _on(self, background: Colour | None) -> np.ndarray:
        if self._image.mode != "RGBA":
            return self._flattened(WHITE)
        return self._flattened(background) if background else np.asarray(self._image)

    def _resized(self, pixels: np.ndarray, size: Extent, background: Colour | None, resample: Resample) -> np.ndarray:
        if self._image.mode == "RGBA" and not background:
            return resizing.transparent(pixels, size, resample)
        opaque = self._in_srgb(resizing.opaque(pixels, size, resample))
        return opaque if background else cv2.cvtColor(opaque, cv2.COLOR_RGB2RGBA)


def fitted(file: bytes | Image.Image, size: Spelt, fit: Fit = "crop", background: Colour | None = WHITE) -> np.ndarray:
    """As a dataset stores it."""
    return Decoded(file, max(*Extent.of(size), IDENTIFYING_SIZE)).fitted(Extent.of(size), fit, background)


def opened(path: str, size: int) -> Decoded:
    if not storage.exists(path) or storage.is_folder(path):
        raise UserError(f"There is no image file at {path}.")
    try:
        return Decoded(storage.read_bytes(path), max(size, IDENTIFYING_SIZE))
    except BadImage as error:
        raise UserError(f"Cannot use {path} ({error}).") from error


def load_image(path: str, size: int, fit: Fit = "crop", background: Colour | None = WHITE) -> np.ndarray:
    return opened(path, size).fitted(Extent(size, size), fit, background).copy()


def encode(pixels: np.ndarray, image_format: str) -> bytes:
    """A `png` or `jpeg` file of an RGB picture, or a `png` of an RGBA one, without the colours that do not show."""
    if pixels.shape[2] == 4:
        return cv2.imencode(".png", cv2.cvtColor(pixels * (pixels[..., 3:] > 0), cv2.COLOR_RGBA2BGRA))[1].tobytes()
    options = _JPEG_OPTIONS if image_format == "jpeg" else ()
    return cv2.imencode(f".{image_format}", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def is_stored(content: bytes, pixels: np.ndarray, image_format: str) -> bool:
    """Whether `encode` could have made this file from such pixels."""
    with suppress(UnidentifiedImageError):
        image = Image.open(io.BytesIO(content), formats=[image_format.upper()])
        return (image.height, image.width, len(image.getbands())) == pixels.shape
    return False


def _load(content: bytes, size: int | None) -> Loaded:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about odd metadata, and sizes under our limit
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if math.prod(sides := image.size) > MAX_PIXELS:
            raise Image.DecompressionBombError
        if size:
            image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes several times faster at 1/2 to 1/8 scale
        image.load()
        return _upright(_eight_bit(image)), sides


def _load_or_salvage(content: bytes, size: int) -> Loaded:
    try:
        return _load(content, size)
    except Exception as error:  # on a damaged file, Pillow's decoders raise a dozen kinds
        if is_out_of_memory(error) or isinstance(error, Image.DecompressionBombError | BadImage):
            raise
        for attempt in salvage.attempts(content):
            with suppress(OSError, SyntaxError, ValueError):
                first, *others = (_load(each, None) for each in attempt)
                if all(other[0].tobytes() == first[0].tobytes() for other in others):
                    return first
        raise


def _decode(file: bytes | Image.Image, size: int) -> Loaded:
    try:
        if isinstance(file, bytes):
            return _load_or_salvage(file, size)
        file.load()
        return _upright(_eight_bit(file)), file.size
    except Image.DecompressionBombError as error:
        raise BadImage("oversized image", f"more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        known = (x for head, x in _OTHER_FILES.items() if isinstance(file, bytes) and re.match(head, file, re.DOTALL))
        raise BadImage(*next(known, ("unreadable image", f"damaged, or not one of {', '.join(FORMATS)}"))) from error
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, BadImage):
            raise
        reason = "truncated image" if "truncated" in str(error).lower() else "unreadable image"
        raise BadImage(reason, str(error)) from error


def _upright(image: Image.Image) -> Image.Image:
    # ImageOps.exif_transpose also writes the metadata back, which fails on tags that some cameras leave.
    try:
        turn = _TO_UPRIGHT.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return image  # viewers show a picture whose metadata is broken
    return image if turn is None else image.transpose(turn)


def _white_level(image: Image.Image, values: np.ndarray) -> int:
    """No file of floats or 32-bit integers states its range, so only the usual ones are taken."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return 65535
    low, high = values.min(), values.max()
    ranges = {1: -1, 255: 16} if image.mode == "F" else {255: -1, 65535: 16384}  # and what the brightest must pass
    for white, least in ranges.items():
        if -0.05 * white <= low and least < high <= 1.05 * white:
            return white
    raise BadImage("unknown range", f"its values run from {low:g} to {high:g}: save it with 8 or 16 bits")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit and floating-point grey instead of scaling it."""
    if image.mode[0] not in "IF":
        return image
    values = np.nan_to_num(np.asarray(image))
    scaled = values.astype(np.float32) * (255 / _white_level(image, values))
    grey = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    grey.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return grey


def _flattened(image: Image.Image, background: Colour) -> np.ndarray:
    """With a fourth byte that means nothing, which is how Pillow holds a pixel, and suits vector code too."""
    if image.mode == "RGBA":
        flat = Image.new("RGB", image.size, background)
        flat.paste(image, mask=image)
    else:
        flat = image if image.mode == "RGB" else image.convert("RGB")
    return np.frombuffer(flat.tobytes("raw", "RGBX"), np.uint8).reshape(flat.height, flat.width, 4)
