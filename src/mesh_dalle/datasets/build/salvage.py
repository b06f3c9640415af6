"""An image file with less and less of what lies around its pixels, for when that is damaged or too bulky."""

import re
import struct
import zlib
from collections.abc import Iterator

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_WEBP_PIXELS = (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF")
_START_OF_SCAN, _END_OF_JPEG = 0xDA, b"\xff\xd9"
# The number of components; then two bytes for each, the first and last coefficient, and the lowest bit that is sent.
_SCAN_HEADER = re.compile(rb"\xff\xda\x00.([\x01-\x04])(?=(.{11}))", re.DOTALL)
_EXIF, _PROFILE, _ADOBE = 0xE1, 0xE2, 0xEE  # JPEG's application segments; the last says how colours are coded


def _png(content: bytes, kept: tuple[bytes, ...]) -> bytes:
    chunks, at = [], len(_PNG)
    while at + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        body, checksum = content[at + 4 : at + 8 + length], content[at + 8 + length : at + 12 + length]
        is_sound = checksum == struct.pack(">I", zlib.crc32(body))
        if kind in _PNG_PIXELS or (kind in kept and is_sound):
            chunks.append(content[at : at + 12 + length])
        at += 12 + length
    return b"".join([_PNG, *chunks])


def _webp(content: bytes, kept: tuple[bytes, ...]) -> bytes:
    chunks, at = [b"WEBP"], 12
    while at + 8 <= len(content):
        kind, length = struct.unpack_from("<4sI", content, at)
        end = at + 8 + length + length % 2
        if kind in (*_WEBP_PIXELS, *kept) and end <= len(content):
            chunks.append(content[at:end])
        at = end
    return b"".join([b"RIFF", struct.pack("<I", sum(map(len, chunks))), *chunks])


def _jpeg(content: bytes, kept: tuple[int, ...]) -> bytes:
    segments, at = [content[:2]], 2
    while at + 4 <= len(content) and content[at] == 0xFF and content[at + 1] != _START_OF_SCAN:
        end = at + 2 + int.from_bytes(content[at + 2 : at + 4], "big")
        if not 0xE0 <= content[at + 1] <= 0xEF or content[at + 1] in kept:
            segments.append(content[at:end])
        at = end
    return b"".join([*segments, content[at:]])


def _begins_every_scan(jpeg: bytes) -> bool:
    """A progressive file that ends between two scans decodes without complaint, to a coarser picture."""
    scans = [(count[0], rest[2 * count[0] :]) for count, rest in _SCAN_HEADER.findall(jpeg)]
    finished = sum(components * (band[1] - band[0] + 1) for components, band in scans if band[2] & 15 == 0)
    return finished >= 64 * max((components for components, _ in scans), default=1)


def attempts(content: bytes) -> Iterator[tuple[bytes, ...]]:
    """An attempt succeeds if all its files decode, and to the same pixels."""
    if content.startswith(_PNG):
        yield from ((_png(content, kept),) for kept in [(b"iCCP", b"eXIf"), (b"eXIf",), ()])
    elif content.startswith(b"RIFF"):
        yield from ((_webp(content, kept),) for kept in [(b"ICCP", b"EXIF"), ()])
    elif content.startswith(b"\xff\xd8"):
        # Given an end marker, libjpeg paints what is missing grey. Only a whole picture ignores the filler before it.
        for kept in [(_ADOBE, _EXIF, _PROFILE), (_ADOBE, _EXIF), (_ADOBE,)]:
            if _begins_every_scan(bare := _jpeg(content, kept).removesuffix(b"\xff")):
                yield tuple(bare + filler * 64 + _END_OF_JPEG for filler in (b"\x00", b"\xa5"))
