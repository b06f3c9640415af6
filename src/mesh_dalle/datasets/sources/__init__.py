"""Reads a file or folder of any known layout as rows. A row that cannot be used is passed on, with its problem."""

import os
import re
from collections.abc import Iterator

from mesh_dalle import storage
from mesh_dalle.console import say, warn
from mesh_dalle.datasets.settings import SourceOptions
from mesh_dalle.datasets.sources import coco, folders, paths, tables, tfrecords, webdataset
from mesh_dalle.datasets.sources.rows import Row, is_image_name
from mesh_dalle.datasets.workspace import is_dataset
from mesh_dalle.errors import UserError

_LISTS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), coco.read_lines_or_list),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".token"), tables.read),
    ".json": coco.read,
}
_ARCHIVES = {".tar": webdataset.read, ".tfrecord": tfrecords.read, ".tfrecords": tfrecords.read}
_REMEDIES = {
    **dict.fromkeys((".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".rar"), "Unpack it first."),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save it as CSV UTF-8."),
    ".parquet": "Convert a list of files to JSON lines: pandas.read_parquet(IN).to_json(OUT, orient='records', "
    "lines=True). For a list of URLs, run img2dataset with --output_format webdataset.",
}
# The lists that a folder is read through: Hugging Face's metadata, ours, COCO's and Flickr's.
_LIST_IN_FOLDER = re.compile(
    r"metadata\.(jsonl|csv|parquet)|captions\.(jsonl?|csv|tsv|txt)|captions_\w+\.json|results\.csv|"
    r"flickr8k\.token\.txt|results_\d+\.token"
)


def check_source(path: str) -> None:
    if storage.is_remote(path):
        raise UserError(f"{path} is not on this machine. Copy it here, or mount its bucket; only --out may be a URL.")
    if not os.path.exists(path):
        raise UserError(f"There is no file or folder {path}.")
    if is_dataset(path):
        raise UserError(f"{path} is already a dataset. Give the images and captions that it was built from.")
    if not os.path.isdir(path) and not os.path.isfile(path):
        raise UserError(f"{path} is a pipe or a device. Save its content as a file.")


def read_source(path: str, options: SourceOptions) -> Iterator[Row]:
    rows = _read_folder(path, options) if os.path.isdir(path) else _read_file(path, options)
    row = None
    for row in rows:
        yield row._replace(captions=None) if options.no_captions else row
    if row is None:
        raise UserError(f"{path} holds no images and lists none.")


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _read_file(path: str, options: SourceOptions) -> Iterator[Row]:
    suffix = _suffix(path)
    if suffix in _LISTS:
        return paths.located(path, _LISTS[suffix](path, options), options.image_root)
    if suffix in _ARCHIVES:
        return _ARCHIVES[suffix](path, options)
    if is_image_name(path):
        return iter([folders.read_file(path, options)])
    remedy = _REMEDIES.get(suffix, f"Give a folder, an image, or a file ending in {', '.join([*_LISTS, *_ARCHIVES])}.")
    raise UserError(f"Cannot read {path}. {remedy}")


def _read_folder(root: str, options: SourceOptions) -> Iterator[Row]:
    lists, archives, has_images = [], [], False
    others: list[str] = []  # files at the top that might be caption lists
    for folder, names in folders.walk(root):
        for name in names:
            has_images = has_images or is_image_name(name)
            if _LIST_IN_FOLDER.fullmatch(name.lower()):
                lists.append(os.path.join(folder, name))
            elif _suffix(name) in _ARCHIVES:
                archives.append(os.path.join(folder, name))
            elif folder == root and _suffix(name) in (*_LISTS, *_REMEDIES) and len(others) < 3:
                others.append(os.path.join(folder, name))

    if lists and not options.no_captions:
        say(f"Taking the images listed in {', '.join(lists[:3])}{' and others' if lists[3:] else ''}.")
        files = lists + archives
    else:
        files = archives
        if has_images and not options.no_captions and folders.has_captions(root):
            yield from folders.read_captioned(root, options)
        elif has_images:
            if others and not options.no_captions:
                warn(f"{root} is read without captions. If {' or '.join(others)} has them, give that file instead.")
            yield from folders.read_plain(root)
        elif others and not archives:
            raise UserError(f"{root} holds no images. If {others[0]} lists them, give that file instead.")
    for path in files:
        yield from _read_file(path, options)
