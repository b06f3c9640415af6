"""`mesh-dalle export`."""

import argparse

from mesh_dalle import storage
from mesh_dalle.cli import options
from mesh_dalle.console import say
from mesh_dalle.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")


def run(args: argparse.Namespace) -> None:
    if storage.names(storage.absolute(args.out)):
        raise UserError(f"{args.out} is not empty. Choose a new folder, or delete that one.")
    from mesh_dalle.compat import short_errors
    from mesh_dalle.training.stored import StoredModel, checkpoint_folder

    out = checkpoint_folder(args.out)
    with short_errors():
        model = StoredModel.open(args.run)
        model.export(out)
    say(f"Wrote {out}: the weights of step {model.step:,} and all that they need. It can be moved anywhere.")
    if model.config.model_type == "dalle":
        options.suggest_sampling(out)
