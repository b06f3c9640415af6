"""Whole JSON files: COCO captions, or a list of the objects that JSON lines would hold."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from mesh_dalle.datasets.settings import SourceOptions
from mesh_dalle.datasets.sources import json_lines
from mesh_dalle.datasets.sources.rows import Problem, Row
from mesh_dalle.datasets.sources.text import read_lines, wrong_encoding
from mesh_dalle.errors import UserError

MAX_FILE_BYTES = 1 << 30  # it is parsed in one piece


def read(path: str, options: SourceOptions) -> Iterator[Row]:
    if _holds_json_lines(path, options):
        yield from json_lines.read(path, options)
        return
    content = _load(path, options.encoding)
    if isinstance(content, list):
        yield from (json_lines.object_row(path, number, entry, options) for number, entry in enumerate(content, 1))
    elif isinstance(content, dict) and all(isinstance(content.get(key), list) for key in ("images", "annotations")):
        yield from _joined(path, content["images"], content["annotations"], options)
    else:
        raise UserError(f'{path} is neither a COCO caption file, with "images" and "annotations", nor a list of rows.')


def read_lines_or_list(path: str, options: SourceOptions) -> Iterator[Row]:
    """A .jsonl file, which `json.dump` of all the rows leaves as one list."""
    with open(path, encoding=options.encoding, errors="replace") as file, suppress(UnicodeError):
        if re.match(r"\s*\[\s*\{", file.read(100)):
            return read(path, options)
    return json_lines.read(path, options)


def _holds_json_lines(path: str, options: SourceOptions) -> bool:
    """Several tools, pandas among them, write JSON lines to a .json file."""
    head = [line.text.strip() for line in islice(read_lines(path, options.encoding), 2)]
    return len(head) == 2 and all(text.startswith("{") and text.endswith("}") for text in head)


def _load(path: str, encoding: str) -> Any:
    if os.path.getsize(path) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB. Convert it to JSON lines, which have no limit.")
    try:
        with open(path, encoding=encoding) as file:
            return json.load(file, strict=False)
    except UnicodeError as error:
        raise UserError(f"{path} is {wrong_encoding(encoding).detail}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}).") from error


def _text(entry: Any, key: str) -> str:
    """Ids are compared as text, because exporters write one id as 7, 7.0 or "7"."""
    value = entry.get(key) if isinstance(entry, dict) else None
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value) if isinstance(value, str | int) else ""


def _joined(path: str, images: list[Any], annotations: list[Any], options: SourceOptions) -> Iterator[Row]:
    if not options.no_captions and not any(_text(annotation, "caption") for annotation in annotations):
        raise UserError(f"{path} has no captions. Use COCO's captions_*.json, or pass --no-captions for a VAE.")
    names: dict[str, str] = {}
    for image in images:
        image_id, name = _text(image, "id"), _text(image, "file_name")
        if names.setdefault(image_id, name) != name:
            raise UserError(f"{path} gives the id {image_id!r} to both {names[image_id]} and {name}. Make ids unique.")
    unmentioned = dict(names)
    for number, annotation in enumerate(annotations, 1):
        image_id = _text(annotation, "image_id")
        unmentioned.pop(image_id, None)
        if image_id in names:
            yield Row(path, number, names[image_id], [_text(annotation, "caption")])
        else:
            yield Row(path, number, problem=Problem("missing image", f"no image has the id {image_id!r}"))
    yield from (Row(path, None, name, []) for name in unmentioned.values())
