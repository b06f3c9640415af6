"""WebDataset tars, as img2dataset also writes them: neighbouring members with one key make a sample."""

import json
import os
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import IO

from mesh_dalle.datasets.settings import SourceOptions
from mesh_dalle.datasets.sources.columns import NoColumn, caption_column
from mesh_dalle.datasets.sources.json_lines import with_captions
from mesh_dalle.datasets.sources.rows import Location, Problem, Row, is_image_name
from mesh_dalle.datasets.sources.text import with_caption_file

_CAPTION_EXTENSIONS = ("txt", "text", "caption")


def read(path: str, options: SourceOptions) -> Iterator[Row]:
    number = 1
    try:
        with tarfile.open(path, "r:") as tar:
            for key, members in groupby(_files(tar), lambda member: _split(member)[0]):
                yield _sample(tar, Row(path, number, key), {_split(m)[1]: m for m in members}, options)
                number += 1
    except tarfile.TarError as error:
        yield Row(path, number, problem=Problem("damaged archive", f"unreadable from this sample on ({error})"))


def _files(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # or tarfile keeps every header in memory
        if not member.isdir() and not os.path.basename(member.name).startswith("."):
            yield member
    # tarfile takes a cut or damaged header for the end of the archive, which is really a block of zeros.
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end-of-archive marker")


def _split(member: tarfile.TarInfo) -> tuple[str, str]:
    """The key and the extension, which starts at the first dot of the file's own name."""
    folder, name = os.path.split(member.name)
    stem, _, extension = name.partition(".")
    return os.path.join(folder, stem), extension.lower()


def _sample(tar: tarfile.TarFile, row: Row, members: dict[str, tarfile.TarInfo], options: SourceOptions) -> Row:
    members = {extension: member for extension, member in members.items() if member.isfile()}
    held = f"among its files ({', '.join(members)})"
    wanted = [options.image_column.lower()] if options.image_column else []
    images = [m for extension, m in members.items() if (extension in wanted if wanted else is_image_name(m.name))]
    if len(images) != 1:
        reason, count = ("several images", "more than one") if images else ("missing image", "no")
        return row._replace(problem=Problem(reason, f"{count} image {held}: --image-column names the extension"))
    row = row._replace(image=images[0].name, location=Location(row.source, images[0].offset_data, images[0].size))
    if options.no_captions:
        return row
    captions: list[str] = []
    texts = [extension for extension in _CAPTION_EXTENSIONS if extension in members]
    for name in options.caption_columns or texts or ["json"]:
        extension = name.lower() if name.lower() in members else "json"
        if extension in members and (file := tar.extractfile(members[extension])):
            if extension == "json":
                row = _with_metadata(row, file, None if name.lower() == "json" else name, options)
            else:
                row = with_caption_file(row, file, options, whole_by_default=True)
            captions += row.captions or []
    if row.captions is None and not row.problem:
        remedy = "pass --caption-column or --no-captions, or keep each sample together with tar --sort=name"
        return row._replace(problem=Problem("no caption", f"none {held}: {remedy}"))
    return row._replace(captions=captions)


def _with_metadata(row: Row, file: IO[bytes], key: str | None, options: SourceOptions) -> Row:
    """`row` with the captions under one key of the sample's .json file."""
    row = with_caption_file(row, file, replace(options, txt_captions="whole"), whole_by_default=True)
    if row.problem or not row.captions:
        return row
    try:
        entry = json.loads(row.captions[0], strict=False)
    except (ValueError, RecursionError):
        entry = None
    if not isinstance(entry, dict):
        return row._replace(problem=Problem("broken line", "its .json file is not a JSON object"))
    try:
        return with_captions(row, [list(entry.values())[caption_column(list(entry), key)]])
    except NoColumn as error:
        return row._replace(problem=Problem("no caption", f"its .json file has {error} or --no-captions"))
