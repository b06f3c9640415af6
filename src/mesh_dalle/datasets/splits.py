"""Finds the files of a training or evaluation split, and checks them before a step is paid for."""

import fnmatch
import glob
import hashlib
import json
import posixpath
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mesh_dalle import storage
from mesh_dalle.config.common_keys import DatasetConfig
from mesh_dalle.datasets.build.workspace import is_unfinished
from mesh_dalle.datasets.manifest import REBUILD, Manifest, Shard, Split, read_manifest
from mesh_dalle.datasets.records import count_records, decode_example, read_records
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.console import say, warn

MAX_SHARD_BYTES = 2**32  # a shard is shuffled in memory
MAX_IMAGE_FILES = 5_000_000  # their names are a constant of the graph
FEWEST_TRUSTED = 32  # eval images
_DECODABLE = (".jpg", ".jpeg", ".png", ".gif", ".bmp")
_COUNTED_AT_ONCE = 16  # each has a read buffer

# Records in each file without a manifest, by `File.key`. A run keeps them, so that resuming does not count again.
Counts = dict[str, int]


class File(NamedTuple):
    path: str
    records: int
    bytes: int
    sha256: str = ""

    @property
    def key(self) -> str:
        return f"{self.path}:{self.bytes}"


@dataclass(frozen=True)
class SplitFiles:
    name: Split
    kind: Literal["records", "image_files"]
    files: tuple[File, ...]
    manifest: Manifest | None = None

    @property
    def records(self) -> int:
        return sum(file.records for file in self.files)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.files[0].path)

    @property
    def drawn_by(self) -> str | None:
        """The fingerprint of a VAE, if a model drew the images. Each record then has its `tokens` too."""
        return self.manifest.vae_fingerprint if self.manifest and self.manifest.kind == "images" else None

    @property
    def before_appends(self) -> list["SplitFiles"]:
        """The split as it was before each `build-dataset --append`, the latest first."""
        earlier, files = [], self.files
        for note in reversed(self.manifest.build.get("appended", []) if self.manifest else []):
            replaced = {storage.join(self.folder, name): x for name, x in note.get("replaced", {}).items()}
            files = tuple(_file(self.folder, Shard(**replaced[x.path])) if x.path in replaced else x for x in files)
            earlier += [files[:count] for count in note["shards_before"].values() if count]
        return [replace(self, files=each) for each in dict.fromkeys(earlier) if each != self.files]

    @property
    def fingerprint(self) -> str:
        """Of the content where a manifest gives it, and otherwise of names and sizes. Moving the folder keeps it."""
        listing = [(posixpath.basename(file.path), *file[1:]) for file in self.files]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


class Splits(NamedTuple):
    train: SplitFiles
    eval: SplitFiles | None
    mixed: tuple[SplitFiles, ...] = ()  # in the order of `dataset.mix`

    @property
    def for_training(self) -> list[SplitFiles]:
        return [self.train, *self.mixed]

    @property
    def present(self) -> list[SplitFiles]:
        return [split for split in (self.train, self.eval, *self.mixed) if split]

    @property
    def fingerprint(self) -> str:
        """Of all the training data."""
        joined = "".join(split.fingerprint for split in self.for_training)
        return hashlib.sha256(joined.encode()).hexdigest() if self.mixed else joined

    @property
    def for_evaluation(self) -> SplitFiles:
        return self.eval or self.train


def _file(folder: str, shard: Shard) -> File:
    return File(storage.join(folder, shard.file), shard.records, shard.bytes, shard.sha256)


def _checked(folder: str, shards: list[Shard]) -> list[File]:
    def check(shard: Shard) -> File:
        path = storage.join(folder, shard.file)
        if (size := storage.size_if_there(path)) is None:
            raise UserError(f"{path} is in its folder's manifest, but missing. Copy it again, or {REBUILD}.")
        if size != shard.bytes:
            raise UserError(
                f"{path} is truncated or changed: it has {size:,} bytes, and the manifest says {shard.bytes:,}. "
                f"Copy it again, or {REBUILD}."
            )
        return _file(folder, shard)

    return list(storage.concurrently(check, shards))


def from_manifest(folder: str, manifest: Manifest, name: Split) -> SplitFiles | None:
    shards = manifest.shards.get(name)
    return SplitFiles(name, "records", tuple(_checked(folder, shards)), manifest) if shards else None


def _counted(path: str, known: Mapping[str, int]) -> File:
    file = File(path, 0, storage.size(path))
    if file.bytes > MAX_SHARD_BYTES:
        raise UserError(f"{path} is over {MAX_SHARD_BYTES:,} bytes, the limit for one shard. Split it into several.")
    return file._replace(records=known[file.key] if file.key in known else count_records(path))


def _foreign_records(name: Split, paths: list[str], known: Mapping[str, int]) -> SplitFiles:
    with ThreadPoolExecutor(_COUNTED_AT_ONCE) as pool:
        files = tuple(file for file in pool.map(lambda path: _counted(path, known), paths) if file.records)
    if not files:
        raise UserError(f"dataset.{name}_path: {paths[0]} and the other files that it matches are empty.")
    try:
        features = decode_example(next(read_records(files[0].path)))
    except ValueError:
        features = {}
    if "image" not in features:
        raise UserError(f"{files[0].path} has no `image` feature. Convert it with `mesh-dalle build-dataset`.")
    return SplitFiles(name, "records", files)


def _image_files(name: Split, paths: list[str]) -> SplitFiles:
    if len(paths) > MAX_IMAGE_FILES:
        raise UserError(f"dataset.{name}_path matches over {MAX_IMAGE_FILES:,} files. Use `mesh-dalle build-dataset`.")
    for path in paths:
        if not path.lower().endswith(_DECODABLE):
            raise UserError(
                f"dataset.{name}_path matches {path}, but a glob of images may hold only {', '.join(_DECODABLE)}. "
                "Narrow it, use `mesh-dalle build-dataset`, or set dataset.tfrecords to true if these are TFRecords."
            )
    return SplitFiles(name, "image_files", tuple(File(path, 1, 0) for path in paths))


def _from_glob(name: Split, pattern: str, tfrecords: bool | None, known: Mapping[str, int]) -> SplitFiles:
    paths = storage.glob(pattern)
    if not paths:
        raise UserError(f"dataset.{name}_path: nothing is at {pattern}. `mesh-dalle build-dataset` makes a dataset.")
    if not (any(".tfrecord" in posixpath.basename(path) for path in paths) if tfrecords is None else tfrecords):
        return _image_files(name, paths)

    manifests = {folder: read_manifest(folder) for folder in sorted({posixpath.dirname(path) for path in paths})}
    for folder, manifest in manifests.items():
        if not manifest and is_unfinished(folder):
            raise UserError(f"{folder} is an unfinished dataset. Run its build-dataset command again to finish it.")
    if not any(manifests.values()):
        return _foreign_records(name, paths, known)
    if (
        len({x and (x.image_size, x.transparent, x.tokenizer and x.tokenizer.fingerprint) for x in manifests.values()})
        > 1
    ):
        raise UserError(
            f"dataset.{name}_path matches datasets that differ in tokenizer, image size or transparency. To merge "
            "them, give their folders to `mesh-dalle build-dataset`."
        )

    files = []
    for folder, manifest in manifests.items():
        assert manifest
        shards = [shard for split in manifest.shards.values() for shard in split]
        files += _checked(folder, [s for s in shards if fnmatch.fnmatchcase(s.file, posixpath.basename(pattern))])
    for stranger in sorted(set(paths) - {file.path for file in files}):
        raise UserError(f"dataset.{name}_path matches {stranger}, which is not in its folder's manifest. Narrow it.")
    return SplitFiles(name, "records", tuple(files), manifest)


def _find(name: Split, path: str, tfrecords: bool | None, known: Mapping[str, int]) -> SplitFiles | None:
    if not storage.is_folder(path):
        return _from_glob(name, path, tfrecords, known)
    manifest = read_manifest(path)
    if manifest is None or manifest.kind != "images":
        raise UserError(
            f"dataset.{name}_path: {path} is not a finished dataset. Run `mesh-dalle build-dataset` to make or finish "
            f"one, or give a glob such as {path}/*.tfrecords."
        )
    # A dataset of its own for evaluation need not have been split.
    found = from_manifest(path, manifest, name if manifest.records(name) else "train")
    return found and replace(found, name=name)


def _without(split: SplitFiles, other: SplitFiles) -> SplitFiles | None:
    taken = {storage.resolved(file.path) for file in other.files}
    files = tuple(file for file in split.files if storage.resolved(file.path) not in taken)
    return replace(split, files=files) if files else None


def _own_splits(dataset: DatasetConfig, known: Mapping[str, int]) -> Splits:
    """With no `eval_path`, a dataset's folder gives its own evaluation split.

    A file that both paths match is held out, unless that would leave none to train on.
    """
    train = _find("train", storage.absolute(dataset.train_path), dataset.tfrecords, known)
    if train is None:
        raise UserError(f"dataset.train_path: {dataset.train_path} holds no training images.")
    if dataset.eval_path is None:
        whole = train.manifest and storage.is_folder(storage.absolute(dataset.train_path))
        return Splits(train, from_manifest(train.folder, train.manifest, "eval") if whole and train.manifest else None)
    held_out = _find("eval", storage.absolute(dataset.eval_path), dataset.tfrecords, known)
    if held_out and (rest := _without(train, held_out)):
        return Splits(rest, held_out)
    return Splits(train, held_out and _without(held_out, train))


def _mixed_in(path: str, dataset: DatasetConfig, held_out: SplitFiles | None, known: Mapping[str, int]) -> SplitFiles:
    try:
        found = _find("train", storage.absolute(path), dataset.tfrecords, known)
    except UserError as error:
        raise type(error)(str(error).replace("dataset.train_path", "dataset.mix", 1)) from error
    found = _without(found, held_out) if found and held_out else found
    if not found:
        raise UserError(f"dataset.mix: {path} holds no training images.")
    return found


def find_splits(dataset: DatasetConfig, known: Mapping[str, int] = {}) -> Splits:
    own = _own_splits(dataset, known)
    return own._replace(mixed=tuple(_mixed_in(path, dataset, own.eval, known) for path in dataset.mix))


def describe_evaluation(dataset: DatasetConfig, splits: Splits) -> None:
    """Says which images are measured, wherever that could come as a surprise."""
    held_out, path = splits.eval, storage.absolute(dataset.eval_path or dataset.train_path)
    if held_out is None:
        say("No images are held out, so evaluations measure the training images.")
        return
    images = f"{held_out.records:,} image{'' if held_out.records == 1 else 's'}"
    whole = held_out.manifest if dataset.eval_path and storage.is_folder(path) else None
    if whole and whole.records("eval") and path != storage.absolute(dataset.train_path):
        say(
            f"Evaluations measure only the eval split of {path}: {images}, without its {whole.records('train'):,} "
            f"training images. To measure them all, set dataset.eval_path to {glob.escape(path)}/*.tfrecords"
        )
    else:
        say(f"Evaluations measure {images} held out in {held_out.folder}.")
    if held_out.records < FEWEST_TRUSTED:
        warn(f"figures from only {images} are not to be trusted. `build-dataset --eval-source` takes a larger set.")


def home_folder(dataset: DatasetConfig) -> str:
    """The deepest folder that holds all of the training split."""
    path = storage.absolute(dataset.train_path)
    return path if storage.is_folder(path) else posixpath.dirname(re.split(r"[*?[]", path)[0])
