"""Small sources to build from, and a way to read a dataset back."""

import functools
import io
import json
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet

from mesh_dalle import storage
from mesh_dalle.cli.main import main
from mesh_dalle.datasets import records, sheets
from mesh_dalle.datasets.build import images
from mesh_dalle.datasets.manifest import read_manifest
from mesh_dalle.datasets.tokenizer import Tokenizer

SIZE = 8


def numbered_png(number):
    """A flat picture whose colour spells `number`, so a record can be traced to its row."""
    return sheets.png_bytes(np.full((12, 16, 3), (number % 256, number // 256, 77), np.uint8))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(folder, *names):
    for number, name in enumerate(names):
        write(folder / name, numbered_png(number))


def write_json_lines(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_source(folder, count):
    write_images(folder, *(f"{number}.png" for number in range(count)))
    rows = [{"image_path": f"{number}.png", "caption": f"picture number {number}"} for number in range(count)]
    return write_json_lines(folder / "list.jsonl", rows)


def tar_bytes(members, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def write_tar(path, numbers, compression=""):
    samples = ({f"{n}.png": numbered_png(n), f"{n}.txt": b"picture number %d" % n} for n in numbers)
    return write(path, tar_bytes({name: x for sample in samples for name, x in sample.items()}, compression))


def write_parquet(path, rows, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata), path, **options)
    return path


def embedded_rows(numbers):
    return [{"image": {"bytes": numbered_png(n), "path": None}, "text": f"picture number {n}"} for n in numbers]


def numbered(numbers):
    return {number: [f"picture number {number}"] for number in numbers}


def sides(out):
    return [sorted(map(number_of, examples(out, split))) for split in ("train", "eval")]


def arguments(source, out, *options):
    sources = source if isinstance(source, list) else [source]
    fixed = ["--out", out, "--image-size", SIZE, "--eval-fraction", 0]
    return [str(argument) for argument in ["build-dataset", *sources, *fixed, *options]]


def build(source, out, *options):
    return main(arguments(source, out, *options))


def examples(out, split="train"):
    paths = [storage.join(str(out), shard.file) for shard in read_manifest(str(out)).shards[split]]
    return [records.decode_example(payload) for path in paths for payload in records.read_records(path)]


def number_of(example):
    red, green, _ = images.fitted(example["image"][0], SIZE)[SIZE // 2, SIZE // 2].tolist()
    return red + 256 * green


def token_lists(example):
    more = iter(example.get("more_captions", []))
    others = [[next(more) for _ in range(length)] for length in example.get("more_caption_lengths", [])]
    return [example["caption"], *others] if example["caption"] else []


def contents(out):
    """{the picture's number: its captions}"""
    tokenizer = read_manifest(str(out)).tokenizer and Tokenizer.load(str(out))
    found = examples(out)
    by_number = {number_of(example): [tokenizer.decode(ids) for ids in token_lists(example)] for example in found}
    assert len(by_number) == len(found)
    return by_number


def built(source, out, *options):
    assert build(source, out, *options) == 0
    return contents(out)


def skipped(out, *keys):
    rows = map(json.loads, (out / "skipped.jsonl").read_bytes().splitlines())
    return [tuple(row[key] for key in keys) for row in rows]


def files(out):
    return {path.name: path.read_bytes() for path in Path(out).iterdir()}


def saved(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return str(path)


def follow(message, program="img2dataset"):
    """The arguments of the command that a message gives."""
    return shlex.split(next(line for line in message.splitlines() if line.strip().startswith(program)))[1:]


def photo(number, size=(96, 64)):
    """Smooth and unlike any other number's, so that it has near copies when it is resized or compressed."""
    coarse = np.random.default_rng(number).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def photo_of(example, among):
    """The number of the photograph in a record."""
    own = images.fitted(example["image"][0], SIZE).astype(int)
    return min(among, key=lambda number: np.abs(_small_photo(number) - own).sum())


@functools.cache
def _small_photo(number):
    return images.fitted(photo(number), SIZE)


def plainly(*words):
    return main(["build-dataset", *map(str, words)])
