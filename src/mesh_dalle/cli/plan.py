"""`mesh-dalle plan`."""

import argparse
import json
import os
from dataclasses import asdict

from mesh_dalle.accelerators import parse_accelerator
from mesh_dalle.cli import options
from mesh_dalle.config.loading import load_config
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.console import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("--accelerator", required=True, metavar="TYPE", help="such as v3-32, v4-64 or v6e-8")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from mesh_dalle.planning.sizes import completed

    accelerator = parse_accelerator(args.accelerator)
    config, assumed = completed(load_config(args.model, args.set))
    plan = choose_mesh(config, accelerator.devices)
    for warning in plan.warnings:
        warn(warning)
    # Read when TensorFlow loads. Folding constants in a large model's step takes more memory than a laptop has.
    os.environ["TF_XLA_FLAGS"] = "--tf_xla_disable_constant_folding=true"
    from mesh_dalle.planning.report import make_report

    report = make_report(config, plan, accelerator, assumed)
    print(json.dumps(asdict(report)) if args.json else report.text())
