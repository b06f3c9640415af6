"""Contact sheets: a grid of pictures, each with its caption under it."""

import io
import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from mesh_dalle import storage
from mesh_dalle.datasets import lettering
from mesh_dalle.datasets.lettering import LINE_HEIGHT
from mesh_dalle.datasets.pixels import in_colour, pil_image
from mesh_dalle.runtime.console import warn

MAX_SHEET_PICTURES = 256
_CELL = 128  # smaller pictures are enlarged by a whole factor, up to this
_GAP = 8
_LABEL_WIDTH = 168
_PAPER = (240, 240, 240)  # off-white, so a picture with a white ground keeps its edge
_CHEQUER, _CHEQUER_LEVELS = 8, np.array([170, 215], np.uint8)  # its squares' side. White and black both show on it.


def _enlarged(image: np.ndarray) -> Image.Image:
    factor = max(1, _CELL // max(image.shape[:2]))
    image = image.repeat(factor, axis=0).repeat(factor, axis=1)
    ground = _CHEQUER_LEVELS[(np.indices(image.shape[:2]) // _CHEQUER).sum(0) % 2, None] if image.shape[2] == 4 else 0
    return Image.fromarray(in_colour(image, ground))


def contact_sheet(
    images: Sequence[np.ndarray],
    captions: Sequence[str] | None = None,
    columns: int | None = None,
    lines: int = 4,
    row_labels: Sequence[str] = (),
) -> np.ndarray:
    """uint8 [H, W, 3] from uint8 [h, w, channels] pictures, row by row. The grid is near square unless told."""
    pictures = [_enlarged(np.asarray(image)) for image in images]
    columns = min(columns or math.ceil(math.sqrt(len(pictures))), len(pictures))
    width, height = max(_CELL * 3 // 4, *(p.width for p in pictures)), max(p.height for p in pictures)
    texts = [lettering.wrapped(text, width, lines) for text in ([""] * len(pictures) if captions is None else captions)]
    labels = [lettering.wrapped(text, _LABEL_WIDTH, _CELL // LINE_HEIGHT) for text in row_labels]
    height, margin = max([height, *(len(x) * LINE_HEIGHT for x in labels)]), _GAP + bool(labels) * (_LABEL_WIDTH + _GAP)

    tops = [_GAP]
    for start in range(0, len(pictures), columns):
        tops.append(tops[-1] + height + LINE_HEIGHT * max(map(len, texts[start : start + columns])) + _GAP)
    sheet = Image.new("RGB", (margin + columns * (width + _GAP), tops[-1]), _PAPER)
    draw = ImageDraw.Draw(sheet)
    for index, (picture, text) in enumerate(zip(pictures, texts, strict=True)):
        left, top = margin + index % columns * (width + _GAP), tops[index // columns]
        sheet.paste(picture, (left + (width - picture.width) // 2, top + (height - picture.height) // 2))
        lettering.write(draw, text, left + width // 2, top + height + 2)
    for top, label in zip(tops, labels, strict=False):
        lettering.write(draw, label, margin // 2, top + (height - len(label) * LINE_HEIGHT) // 2)
    return np.array(sheet)


def paired_sheet(real: Iterable[np.ndarray], made: Iterable[np.ndarray], captions: Sequence[str]) -> np.ndarray:
    """Each of a model's pictures, on the right of the real image that it stands for."""
    pictures = [picture for pair in zip(real, made, strict=True) for picture in pair]
    return contact_sheet(pictures, [text for caption in captions for text in ("(real)", caption)], columns=8)


def comparison_sheet(rows: Sequence[tuple[str, np.ndarray]], prompts: Sequence[str]) -> np.ndarray:
    """Labelled rows that each have as many pictures of each prompt. The prompts stand under the last."""
    pictures, columns = [picture for _, row in rows for picture in row], len(rows[0][1])
    captions = [""] * (len(pictures) - columns) + [text for text in prompts for _ in range(columns // len(prompts))]
    return contact_sheet(pictures, captions, columns, row_labels=[label for label, _ in rows])


def png_bytes(image: np.ndarray) -> bytes:
    """A PNG file of a uint8 [h, w, channels] picture."""
    buffer = io.BytesIO()
    pil_image(np.asarray(image)).save(buffer, "PNG")
    return buffer.getvalue()


def save_if_possible(sheet: np.ndarray, path: str) -> str | None:
    """`path`, or None. A shared dataset or run is often read-only, and the figures beside the sheet still stand."""
    try:
        storage.write_bytes(path, png_bytes(sheet))
    except OSError as error:
        warn(f"Cannot write {path} ({error.strerror}). Pass --sheet to put it elsewhere.")
        return None
    return path
