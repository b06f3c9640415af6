"""JSON lines: an object a line, with an image's path and a caption or a list of captions."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mesh_dalle.datasets.build.settings import SourceOptions
from mesh_dalle.datasets.build.sources.cells import captions_in, split_of, with_captions
from mesh_dalle.datasets.build.sources.columns import NoColumn, caption_column, find_columns
from mesh_dalle.datasets.build.sources.rows import Problem, Row, is_image_name, is_url
from mesh_dalle.datasets.build.sources.text import file_captions, read_lines


def read(path: str, options: SourceOptions) -> Iterator[Row]:
    for number, text, problem in read_lines(path, options.encoding):
        if problem:
            yield Row(path, number, problem=problem)
            continue
        try:
            entry = DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            yield Row(path, number, problem=Problem("broken line", f"not JSON ({getattr(error, 'msg', error)})"))
        else:
            yield object_row(path, number, entry, options)


def keep_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a key that is repeated with another value, `json` would keep only the last. This makes them a list."""
    if len(entry := dict(pairs)) == len(pairs):
        return entry
    values: dict[str, list[Any]] = {}
    for key, value in pairs:
        if value not in values.setdefault(key, []):
            values[key].append(value)
    return {key: each if each[1:] else each[0] for key, each in values.items()}


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=keep_repeats)  # a typed tab inside a caption is harmless


def object_row(path: str, number: int, entry: Any, options: SourceOptions) -> Row:
    if not isinstance(entry, dict):
        return Row(path, number, problem=Problem("broken line", "not a JSON object"))
    try:
        columns = find_columns(tuple(entry), options)
    except NoColumn as error:
        if isinstance(url := entry.get("url"), str) and is_url(url) and not any(map(_is_file, entry.values())):
            return Row(path, number, url)
        return Row(path, number, problem=Problem("missing column", str(error)))
    values = list(entry.values())
    image = values[columns.image]
    if not isinstance(image, str):
        return Row(path, number, problem=Problem("broken line", "the image's path is not a string"))
    row = Row(path, number, image, split=None if columns.split is None else split_of(values[columns.split]))
    return with_captions(row, [values[column] for column in columns.captions])


def _is_file(value: Any) -> bool:
    return isinstance(value, str) and is_image_name(value) and not is_url(value)


def metadata_captions(name: str, content: bytes, key: str | None, options: SourceOptions) -> list[str] | Problem:
    """From the .json file that describes one image."""
    text = file_captions(name, content, replace(options, txt_captions="whole"), whole_by_default=True)
    if isinstance(text, Problem):
        return text
    try:
        entry = DECODER.decode(text[0])
    except (ValueError, RecursionError):
        entry = None
    if not isinstance(entry, dict):
        return Problem("broken line", f"{name} is not a JSON object")
    try:
        return captions_in(list(entry.values())[caption_column(list(entry), key)])
    except NoColumn as error:
        return Problem("no caption", f"{name} has {error} or --no-captions")
