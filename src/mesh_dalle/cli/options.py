"""Flags that several commands share."""

import argparse
import shlex
from typing import TYPE_CHECKING

from mesh_dalle.config.loading import parse_overrides
from mesh_dalle.config.schema import Config
from mesh_dalle.engines import choice
from mesh_dalle.errors import UserError
from mesh_dalle.runs.history import config_named
from mesh_dalle.runtime.console import say

if TYPE_CHECKING:
    from mesh_dalle.engines.interface import Engine

FOUND = "those that are found, or else the CPU"


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    summary = f"change a config key, such as {example}; repeat it for several"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=summary)


def add_config(parser: argparse.ArgumentParser) -> None:
    summary = "a config (a shipped name, a name in configs/, or a path), or a run's folder, to use that run's config"
    parser.add_argument("--model", required=True, metavar="NAME|FILE|RUN", help=summary)
    add_overrides(parser, "dataset.image_size=64")


def add_run(parser: argparse.ArgumentParser) -> None:
    summary = "a folder of `train`, a run, an export, hf://OWNER/NAME, or one checkpoint such as RUN/model.ckpt-1000"
    parser.add_argument("run", metavar="RUN", help=summary)


def add_devices(parser: argparse.ArgumentParser, *, many_hosts: bool = True, default: str = "the CPU") -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--tpu", metavar="NAME", help="the TPU to use: local, its name, or its workers as grpc://HOST:PORT,...")
    add("--gpu_ids", "--gpu-ids", nargs="+", metavar="ID", help=f"the GPUs to use, such as 0 1 (default: {default})")
    usual = "xla for --gpu_ids and --tpu local on Python 3.12 or later, and otherwise estimator"
    parser.add_argument("--engine", choices=choice.ENGINES, help=f"what runs the model (default: {usual})")
    parser.set_defaults(coordinator=None, processes=None, process_id=None)
    if many_hosts:
        summary = "Run the command on each. The hosts of a TPU slice find each other without these."
        add = parser.add_argument_group("several hosts", summary).add_argument
        add("--coordinator", metavar="HOST:PORT", help="the address of host 0, and a free port on it")
        add("--processes", type=int, metavar="N", help="the number of hosts")
        add("--process-id", type=int, metavar="I", help="this host's number, counted from 0")


def config_of(args: argparse.Namespace, model_type: str | None = None) -> Config:
    config = config_named(args.model, parse_overrides(args.set), model_type or "dalle")
    if model_type and config.model_type != model_type:
        raise UserError(f"{args.model} is a {config.model_type} config, and this command takes a {model_type} one.")
    return config


def engine_of(args: argparse.Namespace) -> "Engine":
    gpus = choice.gpu_numbers(args.gpu_ids or [])
    meeting = choice.rendezvous(args.coordinator, args.processes, args.process_id)
    name = choice.engine_name(args.engine, gpus=bool(gpus), tpu=args.tpu, many_hosts=bool(meeting))
    workers = choice.tpu_workers(args.tpu)
    gpus = choice.hide_other_devices(gpus, tpu=workers is not None)
    processes = choice.find_processes(name, meeting, tpu=workers is not None)
    args.until_done.enter_context(processes.ending_together())
    return choice.open_engine(name, gpus, workers, processes)


def found_engine(args: argparse.Namespace) -> "Engine":
    if not args.gpu_ids and not args.tpu:
        gpus, args.tpu = choice.found_devices()
        args.gpu_ids = list(map(str, gpus))
    return engine_of(args)


def device_flags(args: argparse.Namespace) -> list[str]:
    """For a suggested command, which would otherwise leave rented devices idle."""
    devices = ["--tpu", args.tpu] if args.tpu else ["--gpu_ids", *args.gpu_ids] if args.gpu_ids else []
    if args.coordinator:
        devices += ["--coordinator", args.coordinator, "--processes", str(args.processes), "--process-id", "0"]
    return [*devices, "--engine", args.engine] if args.engine else devices


def suggest(label: str, *command: str) -> None:
    say(f"{label}: {shlex.join(command)}")


def suggest_sampling(folder: str) -> None:
    suggest("Next", "mesh-dalle", "sample", folder, "--prompt", "one of your captions", "--out", "samples")
