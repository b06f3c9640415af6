"""Coloured shapes with captions, configs that learn them in seconds, and the command line in this process."""

import contextlib
import io
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from forks import Result
from PIL import Image, ImageDraw

from mesh_dalle.cli.main import main
from mesh_dalle.runs import checkpoints
from mesh_dalle.runtime.compat import tf

COLOURS = {"red": (230, 20, 20), "green": (20, 200, 20), "blue": (20, 20, 230)}
SIZE = 16


def attempt(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def run(*words):
    result = attempt(*words)
    assert result.status == 0, result.err
    return result


def refusal(*words):
    result = attempt(*words)
    assert result.status == 2, result.err
    return result.err


def _drawn(image, colour, shape, left, top):
    draw = ImageDraw.Draw(image)
    (draw.rectangle if shape == "square" else draw.ellipse)([left, top, left + 11, top + 11], COLOURS[colour])
    return image


def _on_white(colour, shape, copy):
    return _drawn(Image.new("RGB", (SIZE, SIZE), "white"), colour, shape, 1 + copy % 3, 1 + copy // 3)


def sticker(colour, shape, copy):
    return _drawn(Image.new("RGBA", (24, SIZE)), colour, shape, 5 + copy % 3, 1 + copy // 3)


def write_stickers(folder):
    return write_source(folder, 4, sticker)


def write_source(folder, copies=8, picture=_on_white):
    folder.mkdir(parents=True)
    rows = []
    for colour, shape, copy in itertools.product(COLOURS, ["square", "circle"], range(copies)):
        rows.append({"image_path": f"{len(rows)}.png", "caption": [f"{colour} {shape}", f"a {colour} {shape}"]})
        picture(colour, shape, copy).save(folder / rows[-1]["image_path"])
    (folder / "captions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "captions.jsonl"


def build_dataset(source, out, *options):
    run("build-dataset", source, "--out", out, "--image-size", SIZE, "--shard-size", 10, "--workers", 1, *options)
    return out


VAE = {"num_tokens": 64, "usage_weight": 0.01, "stack_factor": 4, "convblocks": [[1, 32, 1]], "lr": 0.01}
DALLE = {"n_embd": 32, "n_layers": 1, "n_heads": 2, "text_seq_len": 4, "lr": 0.01}
QUICK = {"train_steps": 4, "train_batch_size": 8, "iterations": 2, "eval_steps": 0, "predict_steps": 0}


class Project(NamedTuple):
    source: Path
    dataset: Path
    vae: Path
    dalle: Path

    def command(self, kind, folder, **keys):
        """The words that train a model in `folder`, from a config beside it."""
        sizes = VAE if kind == "vae" else DALLE | {"vae_model": str(self.vae)}
        config = sizes | QUICK | {"model_path": str(folder), "dataset": {"train_path": str(self.dataset)}} | keys
        file = Path(f"{folder}.json")
        file.write_text(json.dumps(config, default=str))
        return [f"train-{kind}", "--model", file]


def _project_in(folder):
    return Project(folder / "source" / "captions.jsonl", folder / "dataset", folder / "vae", folder / "dalle")


def train_project(folder):
    project = _project_in(folder)
    build_dataset(write_source(project.source.parent), project.dataset, "--eval-fraction", 0.15)
    keys = {"train_batch_size": 16, "iterations": 100, "eval_steps": 2, "predict_steps": 1, "ema_decay": 0.9}
    run(*project.command("vae", project.vae, train_steps=1200, steps_per_checkpoint=600, steps_per_eval=1200, **keys))
    run(*project.command("dalle", project.dalle, train_steps=400, **keys))
    return project


def copy_project(folder, to):
    """As if it had been trained there."""
    shutil.copytree(folder, to, dirs_exist_ok=True)
    for file in to.rglob("*.json"):
        file.write_bytes(file.read_bytes().replace(os.fsencode(folder), os.fsencode(to)))
    return _project_in(to)


def variables(folder):
    reader = tf.train.NewCheckpointReader(
        checkpoints.Checkpoint(str(folder), checkpoints.steps_in(str(folder))[-1]).prefix
    )
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def logged(folder, key="step", name="metrics.jsonl"):
    return [json.loads(line)[key] for line in (folder / name).read_text().splitlines()]


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def pictures(folder):
    return np.stack([np.asarray(Image.open(folder / name)) for name in logged(folder, "file", "samples.jsonl")])
