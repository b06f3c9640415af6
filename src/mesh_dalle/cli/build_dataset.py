"""`mesh-dalle build-dataset`."""

import argparse
from typing import Any

from mesh_dalle.api.datasets import OPTIONS, build_dataset
from mesh_dalle.cli.options import suggest
from mesh_dalle.config.extent import Extent
from mesh_dalle.config.validation import checked
from mesh_dalle.datasets.build.settings import RunOptions, Settings, SourceOptions, StoredSize


def add_arguments(
    parser: argparse.ArgumentParser, out: str = "a new folder for the dataset, which may be gs://"
) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a folder; a JSON, CSV or TSV caption file; Parquet; a WebDataset tar; or a dataset. It may be gs://",
    )
    add("--out", required=True, metavar="DIR", help=out)
    Settings.add_flags(parser, "image_size", type=str)
    add("--append", action="store_true", help="add to the dataset in DIR, with its tokenizer, split and settings")
    add("--beam", action="store_true", help="convert on an Apache Beam runner; Beam's own options follow the sources")

    group = parser.add_argument_group("reading")
    SourceOptions.add_flags(group, "image_column")
    summary = "the column, key or tar extension of the caption, or a key of a tar's .json files; repeat it for several"
    group.add_argument("--caption-column", action="append", default=[], metavar="NAME", help=summary)
    SourceOptions.add_flags(group, "image_root", "txt_captions", "no_captions", "caption_template", "encoding")

    Settings.add_flags(
        parser.add_argument_group("images"), "fit", "resample", "transparent", "background", "image_format"
    )
    group = parser.add_argument_group("captions")
    Settings.add_flags(group, "tokenizer", "vocab_size", "add_words", "bpe_dropout", "bpe_variants")

    group = parser.add_argument_group("the eval split")
    summary = "hold out all of this source for evaluation; repeat it for several"
    group.add_argument("--eval-source", action="append", default=[], metavar="SOURCE", help=summary)
    SourceOptions.add_flags(group, "keep_splits")
    Settings.add_flags(group, "eval_fraction")

    group = parser.add_argument_group("output")
    Settings.add_flags(group, "shard_size", "seed")
    RunOptions.add_flags(group)


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """As keywords of `build_dataset`."""
    options = {name: getattr(args, name) for name in OPTIONS if getattr(args, name) is not None}
    options |= {
        name: getattr(args, name) for name in ("eval_source", "caption_column", "append") if getattr(args, name)
    }
    if "image_size" in options:
        options["image_size"] = checked("--image-size", options["image_size"], StoredSize)
    return options | ({"beam": args.beam_flags} if args.beam else {})


def run(args: argparse.Namespace) -> None:
    built = build_dataset(args.sources, args.out, **given_options(args))
    suggest("Look at it", "mesh-dalle", "inspect", built.folder)
    if Extent.of(built.image_size).is_square:
        train_vae = ["train-vae", "--model", "vae_small", "--set", f"dataset.train_path={built.folder}"]
        suggest("Next, sized for a CPU, at 32 pixels", "mesh-dalle", *train_vae)
    else:  # which that config would crop
        suggest("Next", "mesh-dalle", "train", built.folder, "--out", "model", "--minutes", "30")
