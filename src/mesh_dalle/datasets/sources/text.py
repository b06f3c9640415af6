"""Reading text within limits: lists by the line, and the caption files that lie beside images."""

import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from mesh_dalle.datasets.settings import SourceOptions
from mesh_dalle.datasets.sources.rows import Problem, Row
from mesh_dalle.errors import UserError

MAX_LINE_LENGTH = 1_000_000

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" leaves
_TOO_LONG = Problem("oversized line", f"more than {MAX_LINE_LENGTH:,} characters")


class Line(NamedTuple):
    number: int
    text: str
    problem: Problem | None


def wrong_encoding(encoding: str) -> Problem:
    name = encoding.removesuffix("-sig").upper()
    return Problem("wrong encoding", f"not {name} text: save it as UTF-8, or pass --encoding (cp1252, utf-16, ...)")


def read_lines(path: str, encoding: str) -> Iterator[Line]:
    """The lines that are not blank. One bad line does not spoil the others."""
    number = 0
    try:
        with open(path, encoding=encoding, errors="surrogateescape") as file:
            while text := file.readline(MAX_LINE_LENGTH + 1):
                number += 1
                if len(text.rstrip("\n")) > MAX_LINE_LENGTH:
                    while text and not text.endswith("\n"):
                        text = file.readline(MAX_LINE_LENGTH)
                    yield Line(number, "", _TOO_LONG)
                elif text.strip():
                    problem = wrong_encoding(encoding) if _UNDECODED_BYTE.search(text) else None
                    yield Line(number, text.lstrip("\ufeff"), problem)  # joined files have a mark at each seam
    except UnicodeError as error:
        raise UserError(f"{path} is {wrong_encoding(encoding).detail}.") from error


def with_caption_file(row: Row, file: IO[bytes], options: SourceOptions, whole_by_default: bool) -> Row:
    """`row` with a .txt file's captions: the whole file as one, or one a line."""
    content = file.read(MAX_LINE_LENGTH + 1)
    if len(content) > MAX_LINE_LENGTH:
        return row._replace(problem=Problem("oversized line", f"its caption file is over {MAX_LINE_LENGTH:,} bytes"))
    try:
        text = content.decode(options.encoding)
    except UnicodeError:
        return row._replace(problem=wrong_encoding(options.encoding))
    whole = whole_by_default if options.txt_captions == "auto" else options.txt_captions == "whole"
    return row._replace(captions=[text] if whole else text.splitlines())
