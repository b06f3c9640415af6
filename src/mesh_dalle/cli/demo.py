"""`mesh-dalle demo`: the ordinary commands, one after another, on the emoji that come with the package."""

import argparse
import json
import shlex
from importlib.util import find_spec
from pathlib import Path

from mesh_dalle import storage
from mesh_dalle.cli import options
from mesh_dalle.cli.main import run_command
from mesh_dalle.config import bundle
from mesh_dalle.errors import UserError
from mesh_dalle.runtime import stack
from mesh_dalle.runtime.console import say

_ON_THE_SHEET = 24
_GUIDED = ("--guidance", "3", "--best-of", "4")  # about one single draw in a hundred goes astray


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", default="demo", metavar="DIR", help="the folder for all it makes (default: demo)")
    options.add_overrides(parser, "train_steps=100, in both models")
    options.add_devices(parser, many_hosts=False)


def _step(*command: object) -> None:
    words = [str(word) for word in command]
    say(f"\n$ mesh-dalle {shlex.join(words)}")
    run_command(words)


def _beside_the_real_ones(rows: list[dict[str, str]], samples: Path) -> bytes:
    import numpy as np
    from PIL import Image

    from mesh_dalle.datasets.build.images import load_image
    from mesh_dalle.datasets.sheets import paired_sheet, png_bytes
    from mesh_dalle.inference.picture_folder import LIST_FILE

    listed = (samples / LIST_FILE).read_bytes().splitlines()[-len(rows) :]
    made = [np.atleast_3d(Image.open(samples / json.loads(line)["file"])) for line in listed]
    real = [load_image(str(bundle.EMOJI_CAPTIONS.parent / row["image_path"]), len(made[0])) for row in rows]
    return png_bytes(paired_sheet(real, made, [row["caption"] for row in rows]))


def run(args: argparse.Namespace) -> None:
    from mesh_dalle.datasets.manifest import read_manifest

    out = Path(args.out).expanduser().absolute()
    dataset, vae, dalle, sheet = (out / name for name in ("dataset", "vae", "dalle", "samples.png"))
    devices = options.device_flags(args)
    if options.engine_of(args).processes.count > 1:  # which also refuses what cannot work, before anything is built
        raise UserError("The demo runs on one host. On this slice, use train-vae and train-dalle with gs:// paths.")

    def train(model_type: str, *settings: str) -> None:
        words = [
            word for setting in (f"dataset.train_path={dataset}", *settings, *args.set) for word in ("--set", setting)
        ]
        _step(f"train-{model_type}", "--model", f"{model_type}_demo", *words, *devices)

    rows = [json.loads(line) for line in bundle.EMOJI_CAPTIONS.read_bytes().splitlines()]
    # Installing again changes the times of the emoji's files, which the builder would take for other sources.
    if not ((built := read_manifest(str(dataset))) and (built.records("train"), built.image_size) == (len(rows), 32)):
        _step("build-dataset", bundle.EMOJI_CAPTIONS, "--out", dataset, "--image-size", 32, "--eval-fraction", 0)
    train("vae", f"model_path={vae}")
    train("dalle", f"model_path={dalle}", f"vae_model={vae}")
    chosen = rows[:: len(rows) // _ON_THE_SHEET][:_ON_THE_SHEET]
    prompts = out / "prompts.txt"
    storage.write_bytes(str(prompts), "".join(f"{row['caption']}\n" for row in chosen).encode())
    _step("sample", dalle, "--prompts", prompts, *_GUIDED, "--out", out / "samples", *devices)
    storage.write_bytes(str(sheet), _beside_the_real_ones(chosen, out / "samples"))
    say(f"\nOpen {sheet}. The model was trained on these captions, so it shows recall, not generalisation.")
    options.suggest(
        "Next", "mesh-dalle", "sample", str(dalle), "--prompt", chosen[0]["caption"], *_GUIDED, "--out", "samples"
    )
    if not find_spec("gradio"):
        say(f"For the next line, first run: {stack.pip_install(*stack.requirements_of_extra('serve'))}")
    options.suggest("Or try it in a browser", "mesh-dalle", "serve", str(dalle))
