"""`mesh-dalle train`."""

import argparse
from functools import partial

from mesh_dalle.api.from_folder import Minutes, run_job
from mesh_dalle.cli import build_dataset, options
from mesh_dalle.config.loading import parse_overrides
from mesh_dalle.config.validation import checked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--minutes", type=float, required=True, metavar="M", help="the time for it all; raise it to train further")
    add("--from", dest="base", metavar="MODEL", help="fine-tune this run, export or hf://OWNER/NAME")
    options.add_overrides(parser, "token_noise=0.5, or vae.lr=0.005 for one model alone")
    options.add_devices(parser, many_hosts=False, default=options.FOUND)
    build_dataset.add_arguments(parser, "a new folder for the dataset, both models and their sheets")


def run(args: argparse.Namespace) -> None:
    minutes, settings = checked("--minutes", args.minutes, Minutes), parse_overrides(args.set)
    if args.seed is not None:
        settings.setdefault("seed", args.seed)

    building = build_dataset.given_options(args)
    run_job(
        args.sources,
        args.out,
        minutes,
        args.base,
        building,
        settings,
        partial(options.found_engine, args),
        may_exit=True,
    )
    sample = ["sample", args.out, "--prompt", "one of your captions", "--guidance", "2", "--out", "samples"]
    options.suggest("Next", "mesh-dalle", *sample, *options.device_flags(args))
