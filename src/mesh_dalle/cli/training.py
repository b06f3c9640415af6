"""What `train-vae` and `train-dalle` have in common."""

import argparse
from functools import partial
from typing import TYPE_CHECKING

from mesh_dalle.cli import options
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.console import agrees

if TYPE_CHECKING:
    from mesh_dalle.runs.stored_model import StoredModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_devices(parser)
    parser.add_argument(
        "--new", action="store_true", help="delete the run at model_path and start afresh, after asking"
    )
    parser.add_argument("--yes", action="store_true", help="with --new, do not ask")
    parser.add_argument(
        "--doctor", action="store_true", help="before a run's first step, try the devices as `doctor` does"
    )


def train(args: argparse.Namespace, model_type: str) -> "StoredModel":
    config = options.config_of(args, model_type)

    def confirm(folder: str) -> None:
        if not args.yes and not agrees(f"Delete the run in {folder}, with its checkpoints?"):
            raise UserError(f"{folder} is left as it was. Without --new, training carries on from it.")

    engine = options.engine_of(args)
    from mesh_dalle.api.training import run_training
    from mesh_dalle.training import doctor

    check = partial(doctor.check, engine) if args.doctor else None
    model = run_training(config, engine, confirm if args.new else None, check_devices=check)
    options.suggest("Curves and pictures", "tensorboard", "--logdir", model.folder)
    return model
