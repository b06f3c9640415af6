"""Labels in any script, for sheets. GNU Unifont has a glyph for every character of Unicode's first plane."""

import io
import lzma
import re
import unicodedata
from functools import cache

from arabic_reshaper import reshape
from bidi import get_display
from PIL import ImageDraw, ImageFont

from mesh_dalle.config import bundle

LINE_HEIGHT = 16
_INK = (20, 20, 20)
_INVISIBLE = re.compile("[\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")  # the font would draw boxes


@cache
def _font(is_ascii: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    if is_ascii:
        return ImageFont.load_default(13)
    file = io.BytesIO(lzma.decompress(bundle.FONT.read_bytes()))
    return ImageFont.truetype(file, LINE_HEIGHT, layout_engine=ImageFont.Layout.BASIC)


def width_of(line: str) -> float:
    return _font(line.isascii()).getlength(line)


def wrapped(text: str, width: int, most: int) -> list[str]:
    """At most `most` lines. A character that the font lacks, such as an emoji, is spelt by its name."""
    spelt = (c if c < "\ud800" or "\udfff" < c <= "\uffff" else f"[{unicodedata.name(c, '?').lower()}]" for c in text)
    rest, lines = unicodedata.normalize("NFC", " ".join("".join(spelt).split())), list[str]()
    while rest and len(lines) < most:
        end = 1
        while end < min(len(rest), width) and width_of(rest[: end + 1]) <= width:
            end += 1
        if end < len(rest) and " " in rest[: end + 1]:
            end = rest.rindex(" ", 0, end + 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    if rest:
        lines[-1] = lines[-1][:-2] + "..."
    return lines


def write(draw: ImageDraw.ImageDraw, lines: list[str], middle: int, top: int) -> None:
    """Arabic is joined up and, like Hebrew, runs from the right, whichever text libraries the machine has."""
    for number, line in enumerate(lines):
        shown = line if line.isascii() else _INVISIBLE.sub("", get_display(reshape(line)))
        draw.text((middle, top + number * LINE_HEIGHT), shown, _INK, _font(line.isascii()), anchor="ma")
