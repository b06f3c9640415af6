"""Folders of images, with a .txt file of captions for each or with none."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from mesh_dalle.datasets.settings import SourceOptions
from mesh_dalle.datasets.sources.rows import Location, Problem, Row, is_image_name
from mesh_dalle.datasets.sources.text import with_caption_file
from mesh_dalle.datasets.workspace import is_dataset

_NOT_CAPTIONS = re.compile(r"(readme|licen[cs]e|copying|notice)\b", re.IGNORECASE)
_NOT_DATA = ("__MACOSX", "_tmp", "@eaDir")  # left by macOS's zip, img2dataset and Synology drives


def _fail(error: OSError) -> None:
    raise error


def walk(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files' names, sorted, leaving out hidden ones and datasets that this program built."""
    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=_fail, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or is_dataset(folder):
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in _NOT_DATA)
        yield folder, sorted(name for name in names if not name.startswith("."))


def _pairs(root: str) -> Iterator[tuple[str | None, str | None]]:
    """(image, text) for cat.png with cat.txt or cat.png.txt beside it, and None for a half that is not there."""
    for folder, names in walk(root):
        texts = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
        unused = {key: name for key, name in texts.items() if not _NOT_CAPTIONS.match(name)}
        for name in filter(is_image_name, names):
            key = name if name in texts else os.path.splitext(name)[0]
            unused.pop(key, None)
            yield os.path.join(folder, name), os.path.join(folder, texts[key]) if key in texts else None
        yield from ((None, os.path.join(folder, name)) for name in unused.values())


def _distant_pairs(root: str, texts: set[str]) -> dict[str, str]:
    """Pairs images/a/1.png with texts/a/1.txt: by the path below the top folder, else by a stem that is unique."""
    pairs: dict[str, str] = {}
    images = {image for image, text in _pairs(root) if image and not text} if texts else set()
    for keep in (slice(1, None), slice(-1, None)):
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in (images - pairs.keys()) | (texts - set(pairs.values())):
            groups[tuple(os.path.splitext(os.path.relpath(path, root))[0].split(os.sep)[keep])].append(path)
        for key, group in groups.items():
            if key and len(group) == 2 and (group[0] in texts) != (group[1] in texts):
                image, text = sorted(group, key=texts.__contains__)
                pairs[image] = text
    return pairs


def has_captions(root: str) -> bool:
    return any(image and text for image, text in _pairs(root)) or bool(_distant_pairs(root, _lone_texts(root)))


def _lone_texts(root: str) -> set[str]:
    return {text for image, text in _pairs(root) if text and not image}


def read_plain(root: str) -> Iterator[Row]:
    return (_row(root, image) for image, _ in _pairs(root) if image)


def read_captioned(root: str, options: SourceOptions) -> Iterator[Row]:
    distant = _distant_pairs(root, _lone_texts(root))
    claimed = set(distant.values())
    for image, text in _pairs(root):
        if image:
            yield _captioned(_row(root, image), image, text or distant.get(image), options)
        elif text and text not in claimed:
            yield _row(root, text)._replace(problem=Problem("missing image", "no image, or several, with its name"))


def read_file(path: str, options: SourceOptions) -> Row:
    """One image named by itself, as a shell's wildcard does."""
    row, text = Row(path, None, os.path.basename(path), location=Location(path)), f"{os.path.splitext(path)[0]}.txt"
    return _captioned(row, path, text, options) if os.path.exists(text) and not options.no_captions else row


def _row(root: str, path: str) -> Row:
    return Row(root, None, path.removeprefix(root).lstrip(os.sep), location=Location(path))


def _captioned(row: Row, image: str, text: str | None, options: SourceOptions) -> Row:
    if text is None:
        detail = "no .txt file, or several, with its name; --no-captions keeps it"
        return row._replace(problem=Problem("no caption", detail))
    stem = os.path.splitext(image)[0]
    from_img2dataset = os.path.basename(stem).isdigit() and os.path.exists(f"{stem}.json")
    try:
        with open(text, "rb") as file:
            return with_caption_file(row, file, options, whole_by_default=from_img2dataset)
    except OSError as error:
        return row._replace(problem=Problem("no caption", str(error)))
