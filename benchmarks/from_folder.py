"""Runs `train` with no option but its time, and scores the model as the tuned configs' are scored."""

import argparse
import json
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks import commands, drawings, emoji
from benchmarks.pixels import nearest
from benchmarks.quality import __main__ as quality
from benchmarks.quality import fashion, our_side
from benchmarks.stages import stage
from mesh_dalle.config import bundle
from mesh_dalle.datasets.build.images import load_image

# Emoji that the demo has not seen, under names that it has never read.
NEW = {
    "castle": "zorblat",
    "tractor": "quenvil",
    "rocket": "mipsoo",
    "tent": "dralk",
    "volcano": "wubbin",
    "bus": "yefra",
}
DRAWS = 8


def train(source: Path, out: Path, minutes: float, *more: object) -> dict:
    def timed() -> dict:
        started = time.monotonic()
        subprocess.run(commands.words("train", source, "--out", out / "model", "--minutes", minutes, *more), check=True)
        return {"seconds": round(time.monotonic() - started)}

    return stage(out, "train", timed)


def on_emoji(out: Path) -> dict:
    figures, model = train(bundle.EMOJI_CAPTIONS, out, 5), emoji.load(out / "model")
    return figures | {
        "vae_psnr": commands.figures("evaluate", out / "model" / "vae")["psnr_db"],
        "median_psnr": emoji.median_psnr(model, guidance=2),
        "right": emoji.drawn_right(model, emoji.CAPTIONS),
        "right_with_guidance": emoji.drawn_right(model, emoji.CAPTIONS, guidance=2),
    }


def on_fashion(out: Path) -> dict:
    """It needs the `quality` extra."""
    listing = stage(out, "source", lambda: {"path": str(fashion.write_files(out / "source"))})["path"]
    return train(listing, out, 20) | stage(out, "scores", lambda: quality.scores(out / "model", our_side.sample))


def on_clip_art(out: Path) -> dict:
    return train(drawings.write_list(drawings.clip_art(), out / "captions.jsonl"), out, 30)


def fine_tuning(out: Path) -> dict:
    """From the demo's export. A sample is right if its own picture is the nearest, of the old and the new."""
    if not (export := out / "export").exists():
        commands.run("demo", "--out", out / "demo")
        commands.run("export", out / "demo" / "dalle", "--out", export)
    files = dict(drawings.twemoji("Travel & Places"))
    assert not NEW.keys() & set(emoji.CAPTIONS)
    listing = drawings.write_list({files[name]: word for name, word in NEW.items()}, out / "captions.jsonl")
    figures, model = train(listing, out, 2, "--from", export), emoji.load(out / "model")
    real = np.concatenate([[load_image(str(files[name]), 32) for name in NEW], emoji.images()])
    found = nearest(model.generate(list(NEW.values()), DRAWS, guidance=2), real).reshape(-1, DRAWS)
    old = nearest(model.generate(emoji.CAPTIONS, guidance=2), real) - len(NEW)
    return figures | {
        "new_right": (found == np.arange(len(NEW))[:, None]).mean(1).tolist(),
        "old_right": float(np.mean(old == np.arange(len(old)))),
    }


JOBS = {"emoji": on_emoji, "fashion": on_fashion, "clip-art": on_clip_art, "fine-tuning": fine_tuning}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="DIR", help="it carries on from what is there")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    for job in args.jobs:
        (folder := args.out.absolute() / job).mkdir(parents=True, exist_ok=True)
        print(job, json.dumps(JOBS[job](folder)), flush=True)
