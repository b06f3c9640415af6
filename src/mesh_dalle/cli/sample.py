"""`mesh-dalle sample`."""

import argparse
import json
import re
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from mesh_dalle import storage
from mesh_dalle.cli import options
from mesh_dalle.config.loading import parse_overrides
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.console import progress, say
from mesh_dalle.errors import UserError

if TYPE_CHECKING:
    from mesh_dalle.inference.model import Pictures

MAX_PROMPT_FILE_BYTES = 2**26
LIST_FILE, GRID_FILE = "samples.jsonl", "grid.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="repeat it for several")
    add("--prompts", "--prompts-file", metavar="FILE", help="UTF-8 text with a prompt on each line")
    add("--out", required=True, metavar="DIR", help=f"numbered pictures there are kept; {GRID_FILE} is replaced")
    add("-n", type=int, metavar="N", help="pictures of each prompt (default: %(default)s)")
    add("--seed", type=int, metavar="S", help="default: %(default)s")
    add("--guidance", type=float, metavar="G", help="above 1 follows the prompt more closely (default: %(default)s)")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token (default: %(default)s)")
    add("--top-k", type=int, metavar="K", help="choose among the K likeliest tokens (default: all)")
    add("--top-p", type=float, metavar="P", help="choose among the fewest tokens that hold this probability")
    add("--best-of", type=int, metavar="M", help="draw M of each prompt, and keep the N that it makes most likely")
    add("--prime", metavar="IMAGE", help="complete the top of this image")
    add("--prime-rows", type=int, metavar="R", help="rows of its tokens to keep (default: half)")
    options.add_overrides(parser, "predict_batch_size=4")
    options.add_devices(parser)
    parser.set_defaults(**asdict(Sampling()))


def read_prompts(path: str) -> list[str]:
    if Path(path).stat().st_size > MAX_PROMPT_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_PROMPT_FILE_BYTES:,} bytes. Split it.")
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text: it holds NUL characters, as UTF-16 does. Save it as UTF-8.")
    return [line.strip() for line in text.split("\n") if line.strip()]


def _write(out: str, pictures: "Pictures", prompts: list[str], sampling: Sampling) -> None:
    """Numbers the pictures on from those of earlier calls, and adds to their list."""
    from mesh_dalle.sheets import contact_sheet, png_bytes
    from mesh_dalle.training.drawing import MAX_SHEET_PICTURES

    numbers = (re.match(r"(\d{5,})-.*\.png", name) for name in storage.names(out))
    first = max((int(match[1]) + 1 for match in numbers if match), default=0)
    captions, lines = [prompt for prompt in prompts for _ in range(sampling.n)], []
    for number, (image, score, prompt) in enumerate(zip(*pictures, captions, strict=True), first):
        name = f"{number:05}-{'-'.join(re.findall('[a-z0-9]+', prompt.lower()))[:48] or 'sample'}.png"
        storage.write_bytes(storage.join(out, name), png_bytes(image))
        line = {"file": name, "prompt": prompt, **asdict(sampling)} | (
            {"score": float(score)} if sampling.best_of else {}
        )
        lines.append(json.dumps(line) + "\n")
    with storage.open_file(storage.join(out, LIST_FILE), "ab") as file:
        file.write("".join(lines).encode())
    columns = sampling.n if len(prompts) > 1 and 1 < sampling.n <= 16 else None
    sheet = contact_sheet(list(pictures.images[:MAX_SHEET_PICTURES]), captions[:MAX_SHEET_PICTURES], columns)
    storage.write_bytes(storage.join(out, GRID_FILE), png_bytes(sheet))


def run(args: argparse.Namespace) -> None:
    prompts = args.prompt + (read_prompts(args.prompts) if args.prompts else [])
    if not prompts:
        raise UserError("There is nothing to draw. Give --prompt TEXT, or --prompts FILE with a prompt on each line.")
    sampling = Sampling(**{field.name: getattr(args, field.name) for field in fields(Sampling)})
    sampling.check_count(len(prompts))
    settings, cluster = parse_overrides(args.set), options.cluster_of(args)
    import numpy as np
    from PIL import Image

    from mesh_dalle.datasets.images import load_image
    from mesh_dalle.inference.model import Model
    from mesh_dalle.training.stored import StoredModel

    model, out, prime = Model(StoredModel.open(args.run), cluster, settings), storage.absolute(args.out), None
    if args.prime:
        picture = Image.fromarray(load_image(args.prime, model.image_size))
        prime = np.atleast_3d(np.asarray(picture.convert("L") if model.channels == 1 else picture))
    storage.make_folder(out)
    with progress("Sampling", len(prompts) * sampling.candidates) as advance:
        pictures = model.draw(prompts, sampling, prime, args.prime_rows, advance)
    _write(out, pictures, prompts, sampling)
    say(f"Wrote {len(pictures.images):,} pictures and {LIST_FILE} to {out}. Look at {storage.join(out, GRID_FILE)}.")
