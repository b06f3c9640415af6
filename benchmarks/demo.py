"""Times the demo, and checks what it learnt on all its captions: python -m benchmarks.demo [DIR]"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mesh_dalle
from benchmarks import commands
from mesh_dalle import bundle
from mesh_dalle.datasets.images import load_image


def recall(run: Path) -> float:
    """The share of captions whose sample is nearer to their own image than to any other."""
    rows = [json.loads(line) for line in bundle.EMOJI_CAPTIONS.read_bytes().splitlines()]
    originals = np.stack([load_image(str(bundle.EMOJI_CAPTIONS.parent / row["image_path"]), 32) for row in rows])
    samples = mesh_dalle.load(run).generate([row["caption"] for row in rows])
    nearest = [np.square(originals - sample.astype(np.float32)).sum((1, 2, 3)).argmin() for sample in samples]
    return float(np.mean(nearest == np.arange(len(rows))))


def main(out: Path) -> None:
    started = time.monotonic()
    commands.run("demo", "--out", out)
    seconds, vae = time.monotonic() - started, commands.figures("evaluate", out / "vae")
    commands.print_header("Seconds", "PSNR from hard codes", "Codes used of 512", "Captions recalled")
    commands.print_row(f"{seconds:.0f}", f"{vae['psnr_db']:.1f} dB", vae["codes_used"], f"{recall(out / 'dalle'):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
