"""Finding the files that a caption list names."""

import os
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice

from mesh_dalle.console import say
from mesh_dalle.datasets.sources.flickr import without_number
from mesh_dalle.datasets.sources.rows import Location, Problem, Row, is_url
from mesh_dalle.errors import UserError

_ROWS_TRIED = 200
_USUAL_FOLDERS = (
    *("images", "Images", "Flicker8k_Dataset", "Flickr8k_Dataset"),
    *("flickr30k_images", "flickr30k-images", "flickr30k_images/flickr30k_images"),
)
_DOWNLOAD_FIRST = "Download the images with img2dataset (pip install img2dataset), then give its output folder here."


def located(path: str, rows: Iterator[Row], image_root: str | None) -> Iterator[Row]:
    """The rows of the list at `path`, each with its image's location."""
    head = list(islice(rows, _ROWS_TRIED))
    names = [row.image for row in head if row.image]
    if names and all(map(is_url, names)):
        raise UserError(f"{path} lists URLs, not files. {_DOWNLOAD_FIRST}")
    root = image_root or _find_root(path, names)
    for row in chain(head, rows):
        if row.problem:
            yield row
        elif is_url(row.image):
            yield row._replace(problem=Problem("URL", _DOWNLOAD_FIRST))
        elif found := _find(root, row.image):
            yield row._replace(location=Location(found))
        else:
            detail = f"not in {root}, which --image-root can change" if row.image.strip() else "the path is empty"
            yield row._replace(problem=Problem("missing image", detail))


def _spellings(name: str) -> Iterator[str]:
    yield name
    typed = os.path.expanduser(without_number(name).strip().replace("\\", "/"))
    # macOS and Windows compose accents differently, and Linux tells the two apart.
    yield from (typed, unicodedata.normalize("NFC", typed), unicodedata.normalize("NFD", typed))


def _find(root: str, name: str) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(root, spelling) for spelling in _spellings(name))), None)


def _find_root(path: str, names: list[str]) -> str:
    """The list's own folder, or else the first place where COCO, Flickr or the user's shell would have the images."""
    own = os.path.dirname(os.path.abspath(path))
    split = os.path.splitext(os.path.basename(path))[0].rpartition("_")[2]  # captions_train2017.json
    below = ("", split, f"images/{split}", *_USUAL_FOLDERS)
    places = [os.path.normpath(os.path.join(top, name)) for top in (own, os.path.dirname(own)) for name in below]
    for root in filter(os.path.isdir, [*places, os.getcwd()]):
        if any(_find(root, name) for name in names):
            if root != own:
                say(f"Found the images of {path} in {root}.")
            return root
    return own
