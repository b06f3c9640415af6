"""`mesh-dalle compare`."""

import argparse
from contextlib import closing
from dataclasses import fields

from mesh_dalle import storage
from mesh_dalle.cli import options
from mesh_dalle.config.loading import parse_overrides
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.errors import UserError
from mesh_dalle.runs import export_folder
from mesh_dalle.runtime.console import progress, say

_COLUMNS = 4  # at least, unless -n is given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="runs, exports or checkpoints, as `sample` takes them: one a row")
    add("--prompt", action="append", required=True, metavar="TEXT", help="what to draw; repeat it for several")
    add("--out", default="compare.png", metavar="FILE", help="the sheet, a PNG (default: compare.png)")
    Sampling.add_flags(parser, "n", help=f"pictures of each prompt in a row (default: enough for {_COLUMNS} in all)")
    Sampling.add_flags(parser, "guidance", nargs="+", action="extend", help="a row for each value (default: 1)")
    Sampling.add_flags(parser, *(field.name for field in fields(Sampling) if field.name not in ("n", "guidance")))
    options.add_overrides(parser, "predict_batch_size=4")
    options.add_devices(parser, many_hosts=False)


def run(args: argparse.Namespace) -> None:
    from mesh_dalle.datasets.sheets import MAX_SHEET_PICTURES, comparison_sheet, png_bytes

    given, out = Sampling.given_in(vars(args)), storage.absolute(args.out)
    given.setdefault("n", -(-_COLUMNS // len(args.prompt)))
    samplings = [Sampling(**given | {"guidance": guidance}) for guidance in args.guidance or [1.0]]
    if (count := len(args.models) * len(samplings) * len(args.prompt) * samplings[0].n) > MAX_SHEET_PICTURES:
        raise UserError(
            f"That is {count:,} pictures, and a sheet holds {MAX_SHEET_PICTURES}. Lower -n, or ask for less."
        )
    if not out.lower().endswith(".png") or storage.is_folder(out):
        raise UserError(f"--out {args.out}: the sheet is one PNG file, so give a name that ends in .png.")
    for name in args.models:
        export_folder.check_outside(name, out)
    settings, engine = parse_overrides(args.set), options.engine_of(args)
    from mesh_dalle.inference.model import Model
    from mesh_dalle.runs.stored_model import StoredModel

    stored, rows = [StoredModel.open(name) for name in args.models], []
    storage.make_folder(out.rpartition("/")[0] or "/")
    with progress("Sampling", count) as advance:
        for name, source in zip(args.models, stored, strict=True):
            with closing(Model(source, engine, settings)) as model:
                for sampling in samplings:
                    label = f"{name}, step {model.step:,}, guidance {sampling.guidance:g}"
                    rows.append((label, model.draw(args.prompt, sampling).images))
                    advance(len(rows[-1][1]))
    storage.write_bytes(out, png_bytes(comparison_sheet(rows, args.prompt)))
    say(f"Look at {out}.")
