"""`mesh-dalle sample`."""

import argparse
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

from mesh_dalle import storage
from mesh_dalle.cli import options
from mesh_dalle.config.loading import parse_overrides
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.errors import Interrupted, UserError
from mesh_dalle.runs import export_folder
from mesh_dalle.runtime.console import progress, say

MAX_PROMPT_FILE_BYTES = 2**26


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="what to draw; repeat it for several")
    add("--prompts", "--prompts-file", metavar="FILE", help="UTF-8 text with a prompt on each line")
    add("--out", required=True, metavar="DIR", help="the folder to add the pictures to; its grid.png is replaced")
    Sampling.add_flags(parser)
    add("--prime", metavar="IMAGE", help="keep the top of this image, and draw the rest")
    add("--prime-rows", type=int, metavar="R", help="how many rows of that image's tokens to keep (default: half)")
    add(
        "--inpaint", metavar="IMAGE", help="redraw part of this image: where --mask is white, or else where it is clear"
    )
    add("--mask", metavar="MASK", help="a black and white image of the same size")
    options.add_overrides(parser, "predict_batch_size=4")
    options.add_devices(parser)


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


def run(args: argparse.Namespace) -> None:
    prompts = args.prompt + (read_prompts(args.prompts) if args.prompts else [])
    if not prompts:
        raise UserError("There is nothing to draw. Give --prompt TEXT, or --prompts FILE with a prompt on each line.")
    sampling = Sampling(**Sampling.given_in(vars(args)))
    sampling.check_count(len(prompts))
    settings, engine = parse_overrides(args.set), options.engine_of(args)
    from mesh_dalle.inference.model import Model
    from mesh_dalle.inference.picture_folder import GRID_FILE, LIST_FILE, PictureFolder
    from mesh_dalle.runs.stored_model import StoredModel
    from mesh_dalle.training.signals import stop_requests

    engine.processes.check_same({"The number of prompts": len(prompts), **asdict(sampling)})
    export_folder.check_outside(args.run, args.out)
    out = PictureFolder(storage.absolute(args.out), prompts, sampling) if engine.processes.is_first else None
    model = Model(StoredModel.open(args.run), engine, settings)
    kept = model.keeping(args.prime or None, args.prime_rows, args.inpaint, args.mask)
    if out is None:
        model.draw(prompts, sampling, kept)
        return
    with stop_requests() as stop, closing(out), progress("Sampling", len(prompts) * sampling.candidates) as advance:
        with suppress(Interrupted):
            for pictures in model.draw_in_parts(prompts, sampling, kept, advance):
                stop.unsaved_work = True
                out.add(*pictures)
                stop.unsaved_work = False
                if stop.made:
                    break
        stop.unsaved_work = True  # the sheet
    written = f"{out.count:,} picture{'' if out.count == 1 else 's'} and {LIST_FILE} to {out.folder}"
    if out.count < len(prompts) * sampling.n:
        raise Interrupted(f"Stopped, after writing {written}." if out.count else "Stopped before the first picture.")
    say(f"Wrote {written}. Look at {storage.join(out.folder, GRID_FILE)}.")
