"""`mesh-dalle train-vae`."""

import argparse

from mesh_dalle.cli import options, training

add_arguments = training.add_arguments


def run(args: argparse.Namespace) -> None:
    vae = training.train(args, "vae")
    settings = ["--set", f"vae_model={vae.folder}", "--set", f"dataset.train_path={vae.config.dataset.train_path}"]
    options.suggest("See its reconstructions", "mesh-dalle", "evaluate", vae.folder)
    label, model = ("Next", "dalle_example") if args.tpu or args.gpu_ids else ("Next, sized for a CPU", "dalle_small")
    options.suggest(label, "mesh-dalle", "train-dalle", "--model", model, *settings, *options.device_flags(args))
