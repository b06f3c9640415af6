"""Folders of images, with a file of captions beside each, a class's name on the folder, or no captions."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from mesh_dalle import storage
from mesh_dalle.datasets.build.settings import SourceOptions
from mesh_dalle.datasets.build.sources import names
from mesh_dalle.datasets.build.sources.cells import with_found, with_template
from mesh_dalle.datasets.build.sources.json_lines import metadata_captions
from mesh_dalle.datasets.build.sources.rows import Location, Piece, Problem, Row, is_image_name
from mesh_dalle.datasets.build.sources.text import MAX_LINE_LENGTH, file_captions
from mesh_dalle.datasets.build.workspace import JOB_FILE, UNFINISHED, is_dataset
from mesh_dalle.datasets.manifest import FILE_NAME
from mesh_dalle.errors import UserError

_TEXT_SUFFIXES = (".txt", ".caption")
NOT_CAPTIONS = re.compile(r"(readme|licen[cs]e|copying|notice)\b", re.IGNORECASE)
_NOT_DATA = ("__MACOSX", "_tmp", "@eaDir")  # left by macOS's zip, img2dataset and Synology drives


class Listing(NamedTuple):
    folder: str
    subfolders: list[str]
    files: list[str]
    is_built: bool = False


def listing_of(folder: str) -> Listing:
    subfolders, files = storage.folders_and_files(folder)
    visible = [name for name in subfolders if not name.startswith(".") and name not in _NOT_DATA]
    return Listing(folder, visible, [name for name in files if not name.startswith(".")])


def walk(root: str) -> Iterator[Listing]:
    """In sorted order, leaving out hidden files and what lies in the datasets and models that this program made."""
    seen, pending = set(), [root]
    while pending:
        folder = pending.pop()
        if (real := storage.resolved(folder)) in seen:
            continue
        seen.add(real)
        if JOB_FILE in (listing := listing_of(folder)).files:
            continue
        if (FILE_NAME in listing.files or UNFINISHED in listing.subfolders) and is_dataset(folder):
            yield Listing(folder, [], [], is_built=True)
        else:
            yield listing
            pending += [os.path.join(folder, name) for name in reversed(listing.subfolders)]


class Pair(NamedTuple):
    image: str
    texts: list[str] | Problem  # cat.png goes with cat.txt or cat.png.txt, and likewise with .caption
    metadata: str | None  # and with cat.json


class Pairing:
    """Of the names in one folder."""

    def __init__(self, files: Sequence[str]) -> None:
        self.images = list(filter(is_image_name, files))
        self._others: dict[str, list[str]] = defaultdict(list)
        for name in files:
            if name.lower().endswith((*_TEXT_SUFFIXES, ".json")):
                self._others[names.folded(name)].append(name)
        self._exact = {key for image in self.images for key in (image, _stem(image))} if self._others else set()

    def _beside(self, image: str, suffix: str) -> list[str]:
        """The file with the very same name wins, and belongs to no image of another spelling."""
        keys = (image, _stem(image))
        found = [name for key in keys for name in self._others.get(names.folded(key + suffix), ())]
        own = [name for name in found if _stem(name) in keys]
        return own[:1] or [name for name in found if _stem(name) not in self._exact]

    def __iter__(self) -> Iterator[Pair]:
        for image in self.images:
            found = [self._beside(image, suffix) for suffix in _TEXT_SUFFIXES] if self._others else []
            unclear = next((each for each in found if each[1:]), None)
            texts = names.ambiguous(unclear) if unclear else [name for each in found for name in each]
            yield Pair(image, texts, next(iter(self._beside(image, ".json")), None) if self._others else None)

    def unpaired(self) -> list[str]:
        """The caption and .json files that go with no image."""
        used = {name for pair in self if not isinstance(pair.texts, Problem) for name in (*pair.texts, pair.metadata)}
        return [name for group in self._others.values() for name in group if name not in used]

    def lone_texts(self) -> list[str]:
        return [x for x in self.unpaired() if x.lower().endswith(_TEXT_SUFFIXES) and not NOT_CAPTIONS.match(x)]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def distant_pairs(root: str, texts: set[str]) -> dict[str, tuple[str, ...]]:
    """Pairs images/a/1.png with texts/a/1.txt: by the path below the top folder, else by a stem that is unique.

    An image has its caption file or, where that is not certain, all the files that share its stem.
    """
    listings = walk(root) if texts else ()
    left = texts | {os.path.join(x.folder, pair.image) for x in listings for pair in Pairing(x.files) if not pair.texts}
    pairs: dict[str, tuple[str, ...]] = {}
    _check_one_tree(root, texts, left - texts)
    for keep in (slice(1, None), slice(-1, None)):
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in left:
            groups[tuple(names.folded(_stem(_below(root, path))).split("/")[keep])].append(path)
        for group in (group for key, group in groups.items() if key and texts.intersection(group)):
            first = sorted(group)[:10]
            for image in set(group) - texts:
                pairs[image] = tuple(path for path in first if path != image)[:9]
                left -= {*group} if len(group) == 2 else set()
    return pairs


def _check_one_tree(root: str, texts: set[str], images: set[str]) -> None:
    """Masks and thumbnails have their pictures' names, in a folder of their own."""

    def parts(path: str) -> list[str]:
        return names.folded(_stem(_below(root, path))).split("/")

    trees: dict[tuple[str, ...], dict[str, str]] = defaultdict(
        dict
    )  # by the end of a path: an image in each top folder
    for image in images:
        for count in (1, 2):
            trees[tuple(parts(image)[-count:])][parts(image)[0] if "/" in _below(root, image) else ""] = image
    for end, count in Counter(tuple(parts(text)[1:][-2:]) for text in sorted(texts)).items():
        if count == 1 and len(rivals := sorted(trees.get(end, {}).values())) > 1:
            raise UserError(
                f"One caption file fits both {rivals[0]} and {rivals[1]}. If one of those folders holds masks "
                f"or copies, move it out of {root}."
            )


def _below(root: str, path: str) -> str:
    return path.removeprefix(root).lstrip("/")


def _read(path: str) -> bytes | Problem:
    try:
        with storage.open_file(path) as file:
            return file.read(MAX_LINE_LENGTH + 1)
    except OSError as error:
        if not storage.is_absent(error):
            raise
        return Problem("no caption", str(error))


def metadata_in(path: str, options: SourceOptions) -> Iterator[list[str] | Problem]:
    content, keys = _read(path), options.caption_columns or [None]
    return (content if isinstance(content, Problem) else metadata_captions(path, content, x, options) for x in keys)


def _captioned(row: Row, folder: str, pair: Pair, options: SourceOptions) -> Row:
    if isinstance(pair.texts, Problem):
        return row._replace(problem=pair.texts)
    found: Iterable[list[str] | Problem]
    if pair.texts and not (options.caption_columns and pair.metadata):
        from_img2dataset = _stem(pair.image).isdigit() and pair.metadata is not None
        contents = {path: _read(path) for path in (os.path.join(folder, name) for name in pair.texts)}
        found = (
            x if isinstance(x, Problem) else file_captions(path, x, options, whole_by_default=from_img2dataset)
            for path, x in contents.items()
        )
    elif options.caption_template and not (options.caption_columns and pair.metadata):
        return with_template(row, options, os.path.basename(storage.normalised(folder)), pair.image)
    elif pair.metadata:
        found = metadata_in(os.path.join(folder, pair.metadata), options)
    else:
        found = [Problem("no caption", "no .txt or .caption file has its name; --no-captions keeps it")]
    return with_found(row, found)


def _row(root: str, path: str) -> Row:
    return Row(root, None, _below(root, path), location=Location(path))


def _paired_row(piece: Piece, distant: dict[str, tuple[str, ...]], options: SourceOptions, pair: Pair) -> Row:
    row = _row(piece.root, path := os.path.join(piece.path, pair.image))
    if elsewhere := distant.get(path):
        texts = [storage.normalised(elsewhere[0])]
        pair = pair._replace(
            texts=names.ambiguous(_below(piece.root, x) for x in elsewhere) if elsewhere[1:] else texts
        )
    return _captioned(row, piece.path, pair, options)


def read_folder(piece: Piece, options: SourceOptions) -> Iterator[Row]:
    pairing = Pairing(listing_of(piece.path).files)
    if piece.kind == "plain":
        yield from (_row(piece.root, os.path.join(piece.path, image)) for image in pairing.images)
        return
    paired = partial(_paired_row, piece, dict(piece.distant_captions), options)
    yield from storage.concurrently(paired, pairing, lambda _: storage.is_slow(piece.path))
    for text in piece.lone_texts:
        yield _row(piece.root, text)._replace(problem=Problem("missing image", "no image, or several, with its name"))


def read_image(piece: Piece, options: SourceOptions) -> Iterator[Row]:
    """One image named by itself, as a shell's wildcard does."""
    folder, name = os.path.split(piece.path)
    row = Row(piece.path, None, name, location=Location(piece.path))
    beside = [key + suffix for key in (name, _stem(name)) for suffix in (*_TEXT_SUFFIXES, ".TXT", ".json")]
    (pair,) = Pairing([name, *(text for text in beside if storage.exists(os.path.join(folder, text)))])
    is_captioned = (pair.texts or pair.metadata or options.caption_template) and not options.no_captions
    yield _captioned(row, folder, pair, options) if is_captioned else row
