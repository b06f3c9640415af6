"""`mesh-dalle plan`."""

import argparse
import json
from dataclasses import asdict

from mesh_dalle.cli import options
from mesh_dalle.config.accelerators import parse_accelerator
from mesh_dalle.config.loading import replace
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.engines.choice import hide_other_devices
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.console import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    add = parser.add_argument
    add("--accelerator", required=True, metavar="TYPE", help="the TPU or GPUs, such as v3-32, v6e-8, tpu7x-8 or h100-8")
    add("--price", type=float, metavar="P", help="the price of an hour of the whole accelerator, not of one chip")
    add("--fit", action="store_true", help="choose the fastest mesh and memory settings that fit")
    add("--longest-caption", type=int, metavar="N", help="in the data, in tokens (default: text_seq_len)")
    add("--json", action="store_true", help="print the plan as one JSON object")


def run(args: argparse.Namespace) -> None:
    from mesh_dalle.config.memory import as_flags
    from mesh_dalle.planning.assumptions import completed
    from mesh_dalle.planning.fitting import fastest_that_fits
    from mesh_dalle.planning.report import make_report

    if args.price is not None and not 0 <= args.price < 1e9:
        raise UserError(f"--price is {args.price}, but must be what an hour costs, such as 32.5.")
    if args.longest_caption is not None and args.longest_caption < 1:
        raise UserError(f"--longest-caption is {args.longest_caption}, but must be a number of tokens, such as 40.")
    accelerator, settings = parse_accelerator(args.accelerator), None
    config, assumed = completed(options.config_of(args))
    if args.fit:
        changes = fastest_that_fits(config, accelerator)
        config, settings = replace(config, changes), as_flags(changes)
    plan = choose_mesh(config, accelerator.devices)
    for warning in plan.warnings:
        warn(warning)
    hide_other_devices([], tpu=False)
    report = make_report(config, plan, accelerator, assumed, args.price, settings, args.longest_caption)
    print(json.dumps(asdict(report)) if args.json else report.text())
