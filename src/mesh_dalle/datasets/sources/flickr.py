"""Flickr8k and Flickr30k token files: `name.jpg#0<TAB>caption`. Their Kaggle editions are ordinary tables."""

import re
from collections.abc import Iterator
from itertools import islice

from mesh_dalle.datasets.settings import SourceOptions
from mesh_dalle.datasets.sources.rows import Problem, Row
from mesh_dalle.datasets.sources.text import read_lines

_LINE = re.compile(r"([^\t]+)#\d+ *\t(.*)")


def recognises(path: str, options: SourceOptions) -> bool:
    return any(_LINE.match(line.text) for line in islice(read_lines(path, options.encoding), 5))


def read(path: str, options: SourceOptions) -> Iterator[Row]:
    for number, text, problem in read_lines(path, options.encoding):
        if match := _LINE.match(text):
            yield Row(path, number, match[1], [match[2]], problem=problem)
        else:
            yield Row(path, number, problem=problem or Problem("broken line", "not NAME#N, a tab and a caption"))
