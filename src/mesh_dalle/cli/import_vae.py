"""`mesh-dalle import-vae`."""

import argparse

from mesh_dalle.cli import options
from mesh_dalle.config.extent import Sides
from mesh_dalle.config.validation import checked
from mesh_dalle.runs import export_folder
from mesh_dalle.runtime.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="NAME|FOLDER", help="a diffusers VQModel, or a pipeline that has one in vqvae/")
    add("--out", required=True, metavar="DIR", help="a new folder for the imported VAE")
    add("--image-size", required=True, metavar="N|WxH", help="the size of the images that it will see")
    summary = "the pixels that it was trained on: from -1 to 1, or from 0 to 1 (default: unit for aMUSEd, else signed)"
    add("--pixels", choices=["signed", "unit"], help=summary)


def run(args: argparse.Namespace) -> None:
    size = checked("--image-size", args.image_size, Sides)
    export_folder.check_free(args.out)
    from mesh_dalle.runs import importing

    files, signed = importing.find(args.source), args.pixels and args.pixels == "signed"
    config = importing.config_of(files, args.source, size, signed)
    with export_folder.writing(args.out) as out:
        importing.write(files, config, out)
    grid, low = config.grid, -1 if config.vqgan and config.vqgan.signed else 0
    say(f"Wrote {out}: a {grid} grid of {config.num_tokens:,} codes. Name it as a transformer's vae_model.")
    say(f"It takes pixels from {low} to 1. If reconstructions have the wrong contrast, import it with other --pixels.")
    options.suggest("See them", "mesh-dalle", "evaluate", out, "--set", "dataset.eval_path=YOUR_DATASET")
