"""`mesh-dalle evaluate`."""

import argparse
import json

from mesh_dalle import storage
from mesh_dalle.cli import options
from mesh_dalle.config.loading import parse_overrides
from mesh_dalle.console import say
from mesh_dalle.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("--split", choices=["eval", "train"], help="default: eval, or train if there is no other")
    parser.add_argument("--batches", type=int, metavar="N", help="stop after N batches (default: the whole split)")
    parser.add_argument("--sheet", metavar="FILE", help="where to write the pictures, a PNG (default: in RUN)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options.add_overrides(parser, "dataset.eval_path=DIR")
    options.add_devices(parser)


def run(args: argparse.Namespace) -> None:
    if args.batches is not None and args.batches < 1:
        raise UserError(f"--batches is {args.batches}, but must be 1 or more.")
    settings, cluster = parse_overrides(args.set), options.cluster_of(args)
    from mesh_dalle.compat import short_errors
    from mesh_dalle.inference.evaluation import evaluate
    from mesh_dalle.sheets import save_if_possible
    from mesh_dalle.training.stored import StoredModel

    with short_errors():
        model = StoredModel.open(args.run)
        result = evaluate(model, cluster, settings, args.split, args.batches)
    name = f"evaluation-{result.split}-{model.step}.png"
    sheet = save_if_possible(result.sheet, args.sheet or storage.join(model.folder, name))
    report = {"split": result.split, "step": model.step, **result.figures}
    lines = (f"{name:<21}{value:{'.4f' if isinstance(value, float) else ''}}" for name, value in report.items())
    print(json.dumps(report | {"sheet": sheet}) if args.json else "\n".join(lines))
    if result.split == "train":
        say("These are the images that it was trained on, so the figures show fit, not generalisation.")
    if sheet:
        say(f"Wrote {sheet}: look at it, since figures miss what eyes see.")
