"""What a picture is known by, whatever its name, its file's format and the size that it is stored at."""

import hashlib
import struct
from itertools import pairwise
from typing import NamedTuple

import cv2
import google_crc32c
import numpy as np

from mesh_dalle.config.extent import Extent

FEATURE = "identity"  # of a record
THUMBNAIL_SIDE = 8
THUMBNAIL_BYTES = 3 * THUMBNAIL_SIDE**2
_LAYOUT = struct.Struct(f"<16sII{THUMBNAIL_BYTES}s")
MUCH_CROPPED = 0.25  # of a picture's area
_BLANK_RANGE = 4  # levels


class Identity(NamedTuple):
    digest: bytes  # equal for identical pictures
    width: int  # at the source, in pixels
    height: int
    thumbnail: bytes  # of the central square, in YCrCb, where JPEG's rough colours count for less

    @classmethod
    def of(cls, planes: list[np.ndarray], sides: Extent, thumbnail: np.ndarray) -> "Identity":
        """Hashing every pixel would take as long as decoding it. The checksums only tell equal thumbnails apart."""
        if not is_blank(thumbnail):  # which has nothing but its exact colour to tell it by
            thumbnail = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2YCrCb)
        about = repr([sorted(sides), *map(google_crc32c.value, planes)]).encode()
        digest = hashlib.sha256(about + thumbnail.tobytes()).digest()[:16]
        return cls(digest, sides.width, sides.height, thumbnail.tobytes())

    @classmethod
    def unpacked(cls, packed: bytes) -> "Identity":
        return cls(*_LAYOUT.unpack(packed))

    def packed(self) -> bytes:
        return _LAYOUT.pack(*self)

    @property
    def short_side(self) -> int:
        return min(self.width, self.height)

    def lying(self) -> "Identity":
        """With the longer side first, as a dataset of squares stores it."""
        return self._replace(width=max(self.width, self.height), height=self.short_side)

    def at_most(self, side: int) -> "Identity":
        """Of a picture that is at hand only as another dataset stored it."""
        factor = min(1, side / self.short_side)
        return self._replace(width=round(self.width * factor), height=round(self.height * factor))

    def share_cropped(self, size: Extent, fit: str) -> float:
        least, most = sorted([self.width * size.height, self.height * size.width])
        return 1 - least / most if fit == "crop" else 0.0

    def is_enlarged(self, size: Extent, fit: str) -> bool:
        return (any if fit == "crop" else all)([self.width < size.width, self.height < size.height])


def thumbnail_of(square: np.ndarray) -> np.ndarray:
    """Each pixel is the mean of its cell. Averaging whole rows first is several times faster on a large picture."""
    if len(square) > 32 * THUMBNAIL_SIDE:
        edges = (round(cell * len(square) / THUMBNAIL_SIDE) for cell in range(THUMBNAIL_SIDE + 1))
        square = np.vstack([cv2.reduce(square[top:bottom], 0, cv2.REDUCE_AVG) for top, bottom in pairwise(edges)])
    return cv2.resize(square, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)


def is_blank(pixels: np.ndarray) -> bool:
    """Whether it is all of one colour. Two rows settle that for most pictures."""
    if cv2.norm(pixels[0], pixels[len(pixels) // 2], cv2.NORM_INF) > _BLANK_RANGE:
        return False
    return all(np.ptp(channel) <= _BLANK_RANGE for channel in cv2.split(pixels))
