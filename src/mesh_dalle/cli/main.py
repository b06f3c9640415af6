"""`mesh-dalle`: picks the command, and turns failures into messages and exit statuses."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from mesh_dalle.console import say
from mesh_dalle.errors import Failure, Interrupted, UserError

# Each is a module of this package, imported only when it is asked for.
COMMANDS = {
    "demo": "train both models on 451 emoji and draw a sheet of samples",
    "build-dataset": "turn captioned images into TFRecords",
    "inspect": "verify a dataset and show what it holds",
    "train-vae": "train the discrete VAE that turns images into tokens",
    "encode": "encode a dataset with its VAE ahead of train-dalle",
    "train-dalle": "train the transformer that writes image tokens from text",
    "sample": "draw pictures of prompts",
    "evaluate": "measure a run and draw a sheet of its pictures",
    "export": "write a small self-contained folder that samples anywhere",
    "tpu": "create, watch and delete Cloud TPUs, and see a run through preemptions",
}


def run_command(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="mesh-dalle", description="Train DALL-E-style text-to-image models.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv and argv[0] == name:
            module = importlib.import_module(f"mesh_dalle.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    args = parser.parse_args(argv)
    args.run_command(args)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        run_command(sys.argv[1:] if argv is None else argv)
    except Interrupted as stop:
        say(str(stop))
        return stop.status
    except Failure as failure:
        say(f"error: {failure}")
        return failure.status
    except OSError as error:
        say(f"error: {error}")
        wrong_path = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)
        return UserError.status if isinstance(error, wrong_path) else Failure.status
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    return 0
