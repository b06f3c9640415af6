"""Flags that several commands share."""

import argparse
import shlex
from typing import TYPE_CHECKING

from mesh_dalle.config.loading import load_config
from mesh_dalle.config.schema import Config
from mesh_dalle.console import say
from mesh_dalle.errors import UserError

if TYPE_CHECKING:
    from mesh_dalle.training.cluster import Cluster


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    summary = f"change a config key, such as {example}; repeat it for several"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=summary)


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME|FILE", help="a config: shipped, in configs/, or a path")
    add_overrides(parser, "dataset.image_size=64")


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run or an export, or one checkpoint such as RUN/model.ckpt-1000")


def add_devices(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--tpu", metavar="NAME", help="local, a TPU's name, or its workers as grpc://HOST:PORT with commas between")
    add("--gpu_ids", "--gpu-ids", nargs="+", metavar="ID", help="such as device:GPU:0 device:GPU:1 (default: the CPU)")


def config_of(args: argparse.Namespace, model_type: str) -> Config:
    config = load_config(args.model, args.set)
    if config.model_type != model_type:
        raise UserError(f"{args.model} is a {config.model_type} config, and this command takes a {model_type} one.")
    return config


def cluster_of(args: argparse.Namespace) -> "Cluster":
    workers = []
    if args.tpu and "://" in args.tpu:
        workers = [address.strip().removeprefix("grpc://") for address in args.tpu.split(",")]
    elif args.tpu not in (None, "local"):
        from mesh_dalle.cloud.resolve import worker_addresses

        workers = worker_addresses(args.tpu)
    from mesh_dalle.training import cluster

    if args.tpu is not None:
        return cluster.tpu(workers)
    return cluster.gpus(args.gpu_ids) if args.gpu_ids else cluster.Cluster()


def device_flags(args: argparse.Namespace) -> list[str]:
    """For a suggested command, which would otherwise leave rented devices idle."""
    return ["--tpu", args.tpu] if args.tpu else ["--gpu_ids", *args.gpu_ids] if args.gpu_ids else []


def suggest(label: str, *command: str) -> None:
    say(f"{label}: {shlex.join(command)}")


def suggest_sampling(folder: str) -> None:
    suggest("Next", "mesh-dalle", "sample", folder, "--prompt", "one of your captions", "--out", "samples")
