"""`mesh-dalle caption`."""

import argparse
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from mesh_dalle import storage
from mesh_dalle.cli import options
from mesh_dalle.config.extent import Extent
from mesh_dalle.runtime.console import progress, say, warn

if TYPE_CHECKING:
    import numpy as np

    from mesh_dalle.datasets.caption_list import CaptionList

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ON_THE_SHEET, _THUMBNAIL = 64, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="the images, which may lie in folders within it")
    add("--out", required=True, metavar="FILE", help="the list to write or add to, such as FOLDER/captions.jsonl")
    summary = f"a vision-language model of the transformers library, by Hugging Face name or folder (default: {MODEL})"
    add("--model", default=MODEL, metavar="NAME", help=summary)


def _readable(paths: Iterable[str], side: int) -> dict[str, "np.ndarray"]:
    from mesh_dalle.datasets.build import images

    pictures = {}
    for path in paths:
        try:
            pictures[path] = images.Decoded(storage.read_bytes(path), side).whole(Extent(side, side), images.WHITE)
        except (images.BadImage, FileNotFoundError) as error:
            warn(f"cannot read {path} ({error}).")
    return pictures


def _write_captions(listing: "CaptionList", images: list[str], name: str) -> None:
    from mesh_dalle.inference.captioner import SIDE, Captioner
    from mesh_dalle.training.signals import stop_requests

    model = Captioner(name)
    say(f"Captioning {len(images):,} images with {name}, on the {model.device}.")
    with stop_requests(), progress("Captioning", len(images)) as advance:
        for start in range(0, len(images), model.batch_size):
            pictures = _readable(batch := images[start : start + model.batch_size], SIDE)
            for path, caption in zip(
                pictures, model.captions(list(pictures.values())) if pictures else (), strict=True
            ):
                if caption:
                    listing.add(path, caption, name)
                else:
                    warn(f"the model has no words for {path}.")
            advance(len(batch))


def run(args: argparse.Namespace) -> None:
    from mesh_dalle.datasets.caption_list import AUTHOR, CaptionList
    from mesh_dalle.datasets.sheets import contact_sheet, png_bytes

    folder = storage.absolute(args.folder)
    listing = CaptionList(folder, os.path.abspath(os.path.expanduser(args.out)))
    if images := listing.uncaptioned():
        _write_captions(listing, images, args.model)
    written = [row for row in listing.rows if AUTHOR in row]
    say(f"{listing.path} lists {len(listing.rows):,} images. A model wrote the captions of {len(written):,}.")
    shown = {listing.image_of(row): str(row["caption"]) for row in written[:: len(written) // _ON_THE_SHEET + 1]}
    if pictures := _readable(shown, _THUMBNAIL):
        sheet = contact_sheet(list(pictures.values()), [shown[path] for path in pictures], columns=8)
        storage.write_bytes(listing.sheet, png_bytes(sheet))
        say(f"Look at {listing.sheet}, since models make mistakes. You can correct the list in any editor.")
    options.suggest("Next", "mesh-dalle", "train", args.out, "--out", "model", "--minutes", "10")
