"""Trains this product for a given time, through its commands."""

import json
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import mesh_dalle
from benchmarks import commands
from benchmarks.pixels import psnr
from benchmarks.quality import fashion, recipes
from mesh_dalle.runs import checkpoints

_START_SECONDS = 10  # of the trainer, when it resumes


def build_dataset(folder: Path) -> None:
    options = ["--out", folder / "dataset", "--image-size", fashion.SIZE, "--eval-fraction", 0, "--overwrite"]
    commands.run("build-dataset", fashion.write_files(folder / "source"), *options)
    shutil.rmtree(folder / "source")


def train(folder: Path, kind: str, seconds: float) -> dict:
    """At a constant rate for four fifths of the time. It is then stopped, and resumed for its cooldown."""
    started, chosen, run = time.monotonic(), json.loads((folder / "settings.json").read_text()), folder / kind
    keys = chosen[kind] | {
        "model_path": run,
        "dataset": {"train_path": folder.parent / "dataset"},
        "seed": chosen["seed"],
    }
    keys |= {"eval_steps": 0, "predict_steps": 0, "steps_per_checkpoint": 10_000}
    if kind == "dalle":
        keys |= {"vae_model": folder / "vae", "token_cache": folder / "tokens"}
        shutil.rmtree(folder / "tokens", ignore_errors=True)
    (config := folder / f"{kind}-config.json").write_text(json.dumps(keys, default=str))

    endless = commands.words(f"train-{kind}", "--model", config, "--new", "--yes", settings={"train_steps": 10**9})
    with subprocess.Popen(endless, stderr=subprocess.DEVNULL) as trainer:
        with suppress(subprocess.TimeoutExpired):
            trainer.wait(0.8 * (seconds - _START_SECONDS))
        trainer.terminate()
    steps = checkpoints.steps_in(str(run))[-1] * 5 // 4
    commands.run(f"train-{kind}", "--model", config, settings={"train_steps": steps})
    figures = {"seconds": time.monotonic() - started, "steps": steps}
    if kind == "vae":
        vae, test = mesh_dalle.load(run, predict_batch_size=250), fashion.load("t10k")[0]
        figures["psnr_db"] = psnr(vae.decode(vae.encode(test)), test)
    return figures


def sample(folder: Path, count: int, guidance: float, file: Path) -> None:
    """The seed is the count, so that the trial set is not among the judged."""
    model, settings = mesh_dalle.load(folder / "dalle", predict_batch_size=100), {"guidance": guidance, "seed": count}
    np.save(file, model.generate(fashion.CAPTIONS, count // 10, temperature=recipes.TEMPERATURE, **settings))
