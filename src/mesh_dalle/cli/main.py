"""`mesh-dalle`: picks the command, and turns failures into messages and exit statuses."""

import argparse
import atexit
import gc
import importlib
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from mesh_dalle.errors import ending_of
from mesh_dalle.runtime import library_logs, stack
from mesh_dalle.runtime.console import say

# Each is a module of this package, imported only when it is asked for.
COMMANDS = {
    "demo": "train both models on 451 emoji and draw a sheet of samples",
    "train": "train a model on a folder of captioned images, in the minutes that you give it",
    "caption": "have a vision-language model write captions for a folder of images",
    "build-dataset": "turn captioned images into TFRecords",
    "inspect": "verify a dataset and show what it holds",
    "doctor": "try this machine's devices in about a minute, and print a report",
    "plan": "tell whether a config fits an accelerator, and what it will cost at least",
    "train-vae": "train the discrete VAE that turns images into tokens",
    "import-vae": "take a pretrained VQGAN from diffusers, in place of train-vae",
    "encode": "encode a dataset with its VAE ahead of train-dalle",
    "train-dalle": "train the transformer that writes image tokens from text",
    "sample": "draw pictures of prompts",
    "compare": "draw the same prompts with several models or guidances, on one labelled sheet",
    "serve": "try models in a browser, and call them through OpenAI's Images API",
    "evaluate": "measure a run and draw a sheet of its pictures",
    "export": "write a small self-contained folder that samples anywhere",
    "tpu": "create, watch and delete Cloud TPUs, and see a run through preemptions",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print(stack.versions())
        parser.exit()


def run_command(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="mesh-dalle", description="Train DALL-E-style text-to-image models.")
    parser.add_argument(
        "--version", action=_Version, nargs=0, help="print the versions of mesh-dalle and its libraries"
    )
    verbose: dict[str, Any] = {"action": "store_true", "help": "show TensorFlow's and JAX's own logs"}
    parser.add_argument("--verbose", **verbose)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    chosen = next((word for word in argv if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if chosen == name:
            module = importlib.import_module(f"mesh_dalle.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.add_argument("--verbose", default=argparse.SUPPRESS, **verbose)
            command.set_defaults(run_command=module.run)
    args, others = parser.parse_known_args(argv)
    if others and not getattr(args, "beam", False):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    args.beam_flags = others
    if args.verbose:
        library_logs.show()
    with ExitStack() as args.until_done:
        args.run_command(args)


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or Python spends a second on TensorFlow's objects as it exits
    try:
        run_command(sys.argv[1:] if argv is None else argv)
    except BaseException as error:
        if not (ending := ending_of(error)):
            raise
        say(ending[0])
        return ending[1]
    return 0
