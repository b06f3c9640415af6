"""A look at the first rows of some sources, for choosing how to build them."""

import io
import statistics
import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from PIL import Image

from mesh_dalle import storage
from mesh_dalle.datasets.build import images, sources
from mesh_dalle.datasets.build.settings import MAX_IMAGE_SIZE, Source, SourceOptions
from mesh_dalle.datasets.build.sources.rows import Location

_ROWS, _PICTURES = 20_000, 64


class Preview(NamedTuple):
    pictures: int  # among those rows
    has_captions: bool
    side: int  # the median picture's shorter one
    are_cut_outs: bool  # whether most have a transparent ground, and so no margin that a crop could spare


def _looks(location: Location) -> list[tuple[int, bool]]:
    """Its shorter side, and whether it has transparency. A bad picture is left for the build to report."""
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        content = next(sources.contents(location.path, [location])) if location.is_embedded else None
        if isinstance(content := content or storage.read_bytes(location.path), bytes):
            image = Image.open(io.BytesIO(content), formats=images.FORMATS)
            is_opened = image.has_transparency_data and image.width * image.height <= 2**22
            return [(min(image.size), is_opened and image.convert("RGBA").getchannel("A").getextrema()[0] == 0)]
    return []


def preview(given: Sequence[Source], options: SourceOptions, out: str) -> Preview:
    for source in given:
        sources.check_source(source.path, out)
    pieces = sources.pieces_of(given, options, out)
    rows = list(islice((row for piece in pieces for row in sources.read_piece(piece, options)), _ROWS))
    found = list(dict.fromkeys(row.location for row in rows if row.location and not row.problem))
    # A picture deep in an archive costs all that lies before it.
    spacing = 1 if any(location.is_embedded for location in found) else max(1, len(found) // _PICTURES)
    looks = [look for location in found[::spacing][:_PICTURES] for look in _looks(location)]
    sides, transparent = zip(*looks or [(MAX_IMAGE_SIZE, False)], strict=True)
    has_captions = not rows or any(row.captions is not None or row.problem for row in rows)
    return Preview(len(found), has_captions, statistics.median_low(sides), statistics.mean(transparent) > 0.5)
