"""JSON lines: an object a line, with an image's path and a caption or a list of captions."""

import json
from collections.abc import Iterator
from typing import Any

from mesh_dalle.datasets.settings import SourceOptions
from mesh_dalle.datasets.sources.columns import NoColumn, find_columns
from mesh_dalle.datasets.sources.rows import Problem, Row
from mesh_dalle.datasets.sources.text import read_lines


def read(path: str, options: SourceOptions) -> Iterator[Row]:
    for number, text, problem in read_lines(path, options.encoding):
        if problem:
            yield Row(path, number, problem=problem)
            continue
        try:
            entry = json.loads(text, strict=False)  # a typed tab inside a caption is harmless
        except (ValueError, RecursionError) as error:
            yield Row(path, number, problem=Problem("broken line", f"not JSON ({getattr(error, 'msg', error)})"))
        else:
            yield object_row(path, number, entry, options)


def object_row(path: str, number: int, entry: Any, options: SourceOptions) -> Row:
    if not isinstance(entry, dict):
        return Row(path, number, problem=Problem("broken line", "not a JSON object"))
    try:
        columns = find_columns(tuple(entry), options)
    except NoColumn as error:
        return Row(path, number, problem=Problem("missing column", str(error)))
    values = list(entry.values())
    image = values[columns.image]
    if not isinstance(image, str):
        return Row(path, number, problem=Problem("broken line", "the image's path is not a string"))
    return with_captions(Row(path, number, image), [values[column] for column in columns.captions])


def with_captions(row: Row, cells: list[Any]) -> Row:
    """Each cell is a caption, a list of them, or null."""
    captions = [item for cell in cells for item in (cell if isinstance(cell, list) else [cell]) if item is not None]
    if not all(isinstance(caption, str) for caption in captions):
        return row._replace(problem=Problem("broken line", "a caption is not a string"))
    return row._replace(captions=captions)
