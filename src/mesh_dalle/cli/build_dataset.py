"""`mesh-dalle build-dataset`."""

import argparse
from dataclasses import fields

from mesh_dalle.api.datasets import OPTIONS, build_dataset
from mesh_dalle.cli.options import suggest
from mesh_dalle.datasets.build.settings import MAX_LOSSLESS_SIZE, RunOptions, Settings, SourceOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a folder; a JSON, CSV or TSV caption file; Parquet; a WebDataset tar; or a dataset. It may be gs://",
    )
    add("--out", required=True, metavar="DIR", help="a new folder, which may be gs://")
    add("--image-size", type=int, metavar="N", help="the side of the stored images, in pixels; --append needs none")
    add("--append", action="store_true", help="add to the dataset in DIR, with its tokenizer, split and settings")
    add("--beam", action="store_true", help="convert on an Apache Beam runner; Beam's own options follow the sources")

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
    add("--caption-template", metavar="TEXT", help="caption images by their folder's name, as in 'a photo of a {}'")
    add("--encoding", metavar="NAME", help="of all the text, if that is not UTF-8: cp1252 or utf-16, say")

    add = parser.add_argument_group("images").add_argument
    add("--fit", choices=["crop", "pad"], help=f"crop to the centre, or pad to a square (default: {Settings.fit})")
    add(
        "--background",
        metavar="COLOUR",
        help=f"under transparency and padding: a name or #rrggbb (default: {Settings.background})",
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
        help=f"bpe (trained on these captions), gpt2, a Hugging Face name, or a path (default: {Settings.tokenizer})",
    )
    add("--vocab-size", type=int, metavar="N", help=f"the most ids that bpe may have (default: {Settings.vocab_size})")
    add("--add-words", action="store_true", help="extend --tokenizer with up to --vocab-size ids for these captions")
    add("--bpe-dropout", type=float, metavar="P", help="also store each caption with merges dropped; DALL-E used 0.1")
    add(
        "--bpe-variants",
        type=int,
        metavar="N",
        help=f"with dropout, copies of each caption (default: {Settings.bpe_variants})",
    )

    add = parser.add_argument_group("the eval split").add_argument
    add("--eval-source", action="append", default=[], metavar="SOURCE", help="hold out all of this; may be repeated")
    add("--keep-splits", action="store_true", help="follow the sources' own train, validation and test splits")
    add(
        "--eval-fraction",
        type=float,
        metavar="F",
        help=f"the share held out of the rest (default: {Settings.eval_fraction}, or 0 with either of those)",
    )

    add = parser.add_argument_group("output").add_argument
    add("--shard-size", type=int, metavar="N", help=f"the most images in a shard (default: {Settings.shard_size})")
    add("--seed", type=int, metavar="S", help=f"for the shuffle, the split and dropout (default: {Settings.seed})")
    add("--max-skipped", type=float, metavar="F", help="fail if a larger share of rows is bad (default: %(default)s)")
    add("--workers", type=int, metavar="N", help="processes that convert images (default: one a core)")
    add(
        "--overwrite",
        action="store_true",
        help="replace a dataset in DIR that is damaged, or has other sources or settings",
    )

    # A setting that is not given stays None, so that --append can tell.
    options = (field for kind in (SourceOptions, RunOptions) for field in fields(kind))
    parser.set_defaults(add_words=None, **{f.name: f.default for f in options if f.name != "caption_columns"})


def run(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in OPTIONS}
    out = build_dataset(
        args.sources,
        args.out,
        eval_source=args.eval_source,
        caption_column=args.caption_columns,
        append=args.append,
        beam=args.beam and args.beam_flags,
        **options,
    ).folder
    suggest("Look at it", "mesh-dalle", "inspect", out)
    train_vae = ["train-vae", "--model", "vae_small", "--set", f"dataset.train_path={out}"]
    suggest("Next, sized for a CPU, at 32 pixels", "mesh-dalle", *train_vae)
