"""A folder's list of captions, as JSON lines. Rows are only ever added to it."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from mesh_dalle.datasets.build import sources
from mesh_dalle.datasets.build.settings import Source, SourceOptions
from mesh_dalle.datasets.build.sources import folders
from mesh_dalle.datasets.build.sources.rows import Piece, Row
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.console import muted, warn

AUTHOR = "written_by_model"


class CaptionList:
    def __init__(self, folder: str, path: str) -> None:
        if not os.path.isdir(folder):
            raise UserError(f"There is no folder {folder}. Give one on this machine.")
        if not path.lower().endswith(".jsonl"):
            raise UserError(f"--out {path}: the list is written as JSON lines, so end its name with .jsonl.")
        self._folder, self.path, self.sheet = folder, path, f"{path}.png"
        self.rows = list(self._read()) if os.path.exists(path) else []

    def _read(self) -> Iterator[dict[str, Any]]:
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    rows = [json.loads(line)] if line.strip(b"\xef\xbb\xbf \t\r\n") else []
                    if any(not isinstance(row["image_path"], str) or "caption" not in row for row in rows):
                        raise ValueError("it lacks one")
                except (ValueError, KeyError, TypeError) as error:
                    raise UserError(
                        f"{self.path}, line {number:,}, is not a JSON object in UTF-8 with an image_path and a caption "
                        f"({error}). Correct it, or choose another --out."
                    ) from error
                yield from rows

    def image_of(self, row: dict[str, Any]) -> str:
        return os.path.normpath(os.path.join(os.path.dirname(self.path), row["image_path"]))

    def add(self, image: str, caption: str | Sequence[str], model: str | None = None) -> None:
        row = {"image_path": os.path.relpath(image, os.path.dirname(self.path)), "caption": caption}
        self.rows.append(row | {AUTHOR: model} if model else row)
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with open(self.path, "a+b") as file:
            is_open = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"  # as an editor may leave it
            text = json.dumps(self.rows[-1], ensure_ascii=False)
            file.write(b"\n" * is_open + text.encode(errors="backslashreplace") + b"\n")

    def _found(self) -> dict[str, Row]:
        """What `build-dataset` would read for each image of the folder."""
        with muted():
            pieces = sources.pieces_of([Source(self._folder)], SourceOptions(), self.path)
            rows = (
                row for piece in pieces if piece.path != self.path for row in sources.read_piece(piece, SourceOptions())
            )
            return {os.path.normpath(row.location.path): row for row in rows if row.location and row.captions}

    def uncaptioned(self) -> list[str]:
        """First it copies in the captions that the folder has elsewhere, since a list is read in place of those."""
        listed = {os.path.realpath(self.image_of(row)) for row in self.rows} | {os.path.realpath(self.sheet)}
        walked = (
            os.path.join(x.folder, name) for x in folders.walk(self._folder) for name in folders.Pairing(x.files).images
        )
        if not (images := [path for path in walked if os.path.realpath(path) not in listed]) and not self.rows:
            raise UserError(f"{self._folder} holds no images.")
        found, left = self._found() if images else {}, []
        for image in images:
            row = found.get(os.path.normpath(image)) or next(folders.read_image(Piece(image, "image"), SourceOptions()))
            if own := [text for text in row.captions or () if text.strip()]:
                self.add(image, own if own[1:] else own[0])
            elif row.problem and row.problem.reason != "no caption":
                warn(f"{image} is left out, since its own caption cannot be read: {row.problem.detail}")
            else:
                left.append(image)
        return left
