"""`mesh-dalle train-dalle`."""

import argparse

from mesh_dalle.cli import options, training

add_arguments = training.add_arguments


def run(args: argparse.Namespace) -> None:
    model = training.train(args, "dalle")
    options.suggest_sampling(model.folder)
