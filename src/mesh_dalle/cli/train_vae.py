"""`mesh-dalle train-vae`."""

import argparse

from mesh_dalle.cli import options, training

add_arguments = training.add_arguments
_FOR_A_CPU = ["--set", "train_steps=1000", "--set", "n_embd=128", "--set", "n_layers=3"]


def run(args: argparse.Namespace) -> None:
    vae = training.train(args, "vae")
    settings = ["--set", f"vae_model={vae.folder}", "--set", f"dataset.train_path={vae.config.dataset.train_path}"]
    options.suggest("See its reconstructions", "mesh-dalle", "evaluate", vae.folder)
    devices = options.device_flags(args)
    label, settings = ("Next", settings + devices) if devices else ("Next, sized for a CPU", settings + _FOR_A_CPU)
    options.suggest(label, "mesh-dalle", "train-dalle", "--model", "dalle_example", *settings)
