"""`mesh-dalle build-dataset`."""

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from mesh_dalle import storage
from mesh_dalle.cli.options import suggest
from mesh_dalle.console import say, warn
from mesh_dalle.datasets.settings import MAX_LOSSLESS_SIZE, RunOptions, Settings, SourceOptions

if TYPE_CHECKING:
    from mesh_dalle.datasets.manifest import Manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a folder of images; a JSON lines, CSV, TSV, COCO or Flickr caption file; a WebDataset tar; or "
        "img2dataset's output",
    )
    add("--out", required=True, metavar="DIR", help="a new folder, which may be gs://")
    add("--image-size", required=True, type=int, metavar="N", help="the side of the stored images, in pixels")

    add = parser.add_argument_group("reading").add_argument
    add("--image-column", metavar="NAME", help="the column, key or tar extension that holds the image")
    add(
        "--caption-column",
        dest="caption_columns",
        action="append",
        default=[],
        metavar="NAME",
        help="the same for the caption, or a key of a tar's .json files; repeat it for several",
    )
    add("--image-root", metavar="DIR", help="where a list's image paths start (default: near the list)")
    add("--txt-captions", choices=["auto", "lines", "whole"], help="a .txt file is a caption a line, or one caption")
    add("--no-captions", action="store_true", help="take the images alone, which is all that a VAE needs")
    add("--encoding", metavar="NAME", help="of text that is not UTF-8, such as cp1252 or utf-16")

    add = parser.add_argument_group("images").add_argument
    add("--fit", choices=["crop", "pad"], help="crop to the centre, or pad to a square (default: %(default)s)")
    add(
        "--background",
        metavar="COLOUR",
        help="under transparency and padding: a name or #rrggbb (default: %(default)s)",
    )
    add(
        "--image-format",
        choices=["auto", "png", "jpeg"],
        help=f"auto is PNG up to {MAX_LOSSLESS_SIZE} pixels, then JPEG",
    )

    add = parser.add_argument_group("captions").add_argument
    add(
        "--tokenizer",
        metavar="NAME",
        help="bpe (trained on these captions), gpt2, a Hugging Face name, or a path (default: %(default)s)",
    )
    add("--vocab-size", type=int, metavar="N", help="the most ids that bpe may have (default: %(default)s)")
    add("--bpe-dropout", type=float, metavar="P", help="also store each caption with merges dropped; DALL-E used 0.1")
    add("--bpe-variants", type=int, metavar="N", help="with dropout, copies of each caption (default: %(default)s)")

    add = parser.add_argument_group("output").add_argument
    add("--eval-fraction", type=float, metavar="F", help="the share of images held out (default: %(default)s)")
    add("--shard-size", type=int, metavar="N", help="the most images in a shard (default: %(default)s)")
    add("--seed", type=int, metavar="S", help="for the shuffle, the split and dropout (default: %(default)s)")
    add("--max-skipped", type=float, metavar="F", help="fail if a larger share of rows is bad (default: %(default)s)")
    add("--workers", type=int, metavar="N", help="processes that convert images (default: one a core)")
    add("--overwrite", action="store_true", help="replace a dataset in DIR that has other sources or settings")

    options = (field for kind in (Settings, SourceOptions, RunOptions) for field in fields(kind))
    parser.set_defaults(**{f.name: f.default for f in options if f.name not in ("image_size", "caption_columns")})


def run(args: argparse.Namespace) -> None:
    from mesh_dalle.datasets.builder import build

    values = {**vars(args), "caption_columns": tuple(args.caption_columns)}

    def chosen(kind: Any) -> Any:
        return kind(**{field.name: values[field.name] for field in fields(kind)})

    out = storage.absolute(args.out)
    _summarise(build(args.sources, out, chosen(Settings), chosen(SourceOptions), chosen(RunOptions)), out)


def _summarise(manifest: "Manifest", out: str) -> None:
    from mesh_dalle.datasets.index import MAX_CAPTION_LENGTH
    from mesh_dalle.datasets.workspace import SKIPPED_FILE

    counts, size = manifest.build, manifest.image_size
    train, held_out = manifest.records("train"), manifest.records("eval")
    say(f"{out} holds {train:,} training and {held_out:,} eval images of {size}x{size}, from {counts['rows']:,} rows.")
    if counts["recipe"]["fit"] == "crop":
        say("Any that were not square are cropped to their centre; --fit pad keeps them whole.")
    if counts["rows_merged"]:
        say(f"Rows that added captions to an image named earlier: {counts['rows_merged']:,}.")
    if manifest.tokenizer is None:
        say("It has no captions, so it can train a VAE only.")
    else:
        say(f"Its tokenizer is {manifest.tokenizer.name}, with {manifest.tokenizer.vocab_size:,} ids.")
        if counts["images_without_caption"]:
            warn(f"Images from a source without captions: {counts['images_without_caption']:,}.")
    if counts["captions_cut"]:
        warn(f"Captions that were cut to {MAX_CAPTION_LENGTH:,} characters: {counts['captions_cut']:,}.")
    if counts["rows_skipped"]:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts["skipped_by_reason"].items())
        warn(f"Rows skipped: {counts['rows_skipped']:,} ({reasons}). See {storage.join(out, SKIPPED_FILE)}.")
    if "damaged archive" in counts["skipped_by_reason"]:
        warn("A damaged archive counts as one row, however many samples lay after the damage.")
    if counts["recipe"]["eval_fraction"] and not held_out:
        warn("No image fell in the eval split. Raise --eval-fraction to hold some out.")
    train_vae = ["--model", "vae_example", "--set", f"dataset.train_path={out}", "--set", "model_path=runs/vae"]
    suggest("Look at it", "mesh-dalle", "inspect", out)
    suggest("Next, sized for a CPU", "mesh-dalle", "train-vae", *train_vae, "--set", "train_steps=1000")
