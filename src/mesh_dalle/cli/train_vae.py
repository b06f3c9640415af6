"""`mesh-dalle train-vae`."""

import argparse

from mesh_dalle.cli import options, training

add_arguments = training.add_arguments


def run(args: argparse.Namespace) -> None:
    vae = training.train(args, "vae")
    settings = ["--set", f"vae_model={vae.folder}", "--set", f"dataset.train_path={vae.config.dataset.train_path}"]
    options.suggest("See its reconstructions", "mesh-dalle", "evaluate", vae.folder)
    options.suggest("Next", "mesh-dalle", "train-dalle", "--model", "dalle_example", *settings)
