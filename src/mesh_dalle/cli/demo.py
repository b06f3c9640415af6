"""`mesh-dalle demo`: the ordinary commands, one after another, on the emoji that come with the package."""

import argparse
import json
import shlex
from pathlib import Path

from mesh_dalle import bundle
from mesh_dalle.cli import options
from mesh_dalle.cli.main import run_command
from mesh_dalle.console import say

_ON_THE_SHEET = 36


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", default="demo", metavar="DIR", help="default: %(default)s")
    options.add_overrides(parser, "train_steps=100, for both models")


def _step(*command: object) -> None:
    words = [str(word) for word in command]
    say(f"\n$ mesh-dalle {shlex.join(words)}")
    run_command(words)


def run(args: argparse.Namespace) -> None:
    out = Path(args.out).expanduser().absolute()
    dataset, vae, dalle, sheet = (out / name for name in ("dataset", "vae", "dalle", "samples.png"))

    def train(model_type: str, *settings: str) -> None:
        words = [
            word for setting in (f"dataset.train_path={dataset}", *settings, *args.set) for word in ("--set", setting)
        ]
        _step(f"train-{model_type}", "--model", f"{model_type}_demo", *words)

    _step("build-dataset", bundle.EMOJI_CAPTIONS, "--out", dataset, "--image-size", 32, "--eval-fraction", 0)
    train("vae", f"model_path={vae}")
    train("dalle", f"model_path={dalle}", f"vae_model={vae}")
    captions = [json.loads(line)["caption"] for line in bundle.EMOJI_CAPTIONS.read_bytes().splitlines()]
    chosen = captions[:: len(captions) // _ON_THE_SHEET][:_ON_THE_SHEET]
    prompts = out / "prompts.txt"
    prompts.write_text("\n".join(chosen) + "\n", "utf-8")
    _step("sample", dalle, "--prompts", prompts, "--out", out / "samples")
    sheet.write_bytes((out / "samples" / "grid.png").read_bytes())
    say(f"\nOpen {sheet}. The model was trained on these captions, so it shows recall, not generalisation.")
    options.suggest("Next", "mesh-dalle", "sample", str(dalle), "--prompt", chosen[0], "--out", "samples")
