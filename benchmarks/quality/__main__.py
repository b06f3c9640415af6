"""Trains each side in turn, and has the judges score its samples. It needs the `quality` extra."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peer_environment import ROOT, call, peer_python
from benchmarks.quality import dino, fashion, our_side, recipes
from benchmarks.stages import print_table, stage
from mesh_dalle.datasets.sheets import contact_sheet, png_bytes
from mesh_dalle.inference.judges import check_installed

SAMPLES, TRIAL_SAMPLES = 1000, 200
GUIDANCES = (1.0, 1.5, 2.0, 3.0)
WANTED_ACCURACY = 0.9
ROWS = [
    ("Fréchet distance to the test set, in DINOv2's features", "{dino_frechet:.0f}"),
    ("Kernel distance, in the same", "{dino_kernel:.1f}"),
    ("Fréchet distance, in the classifier's features", "{frechet:.1f}"),
    ("Classified as their prompt", "{accuracy:.1%}"),
    ("Guidance", "{guidance:g}"),
    ("Test PSNR of the VAE", "{vae[psnr_db]:.1f} dB"),
    ("VAE training", "{vae[seconds]:.0f} s, {vae[steps]:,} steps"),
    ("Transformer training", "{dalle[seconds]:.0f} s, {dalle[steps]:,} steps"),
    ("Distance to the nearest training image: median, least", "{nearest_median:.1f}, {nearest_least:.1f}"),
]


def _peer(function: str, *arguments: object) -> dict:
    return call(peer_python(), "quality.peer_side", function, *arguments)


# Each trains a "vae" or a "dalle" for some seconds, and draws a count of samples with some guidance into a file.
SIDES = {
    "mesh-dalle": (our_side.train, our_side.sample),
    "peer": (partial(_peer, "train"), partial(_peer, "sample")),
}


def classified(file: Path) -> dict:
    return call(peer_python(), "quality.judge", "score", file.parents[1] / "judge.pt", file)


def scores(folder: Path, sample: Callable[..., object]) -> dict:
    """At the weakest guidance that reaches the wanted accuracy on a trial set, or else at the most accurate one."""
    file, trials = folder / "samples.npy", {}
    for guidance in GUIDANCES:
        sample(folder, TRIAL_SAMPLES, guidance, file)
        trials[guidance] = classified(file)["accuracy"]
        if trials[guidance] >= WANTED_ACCURACY:
            break
    sample(folder, SAMPLES, guidance := max(trials, key=trials.__getitem__), file)
    first = np.load(file).reshape(10, -1, fashion.SIZE, fashion.SIZE, 1)[:, :5].swapaxes(0, 1)
    sheet = contact_sheet(list(np.concatenate(list(first))), [""] * 40 + fashion.NAMES, columns=10)
    (folder / "samples.png").write_bytes(png_bytes(sheet))
    return classified(file) | dino.distances_of(file) | {"guidance": guidance}


def real_scores(folder: Path) -> dict:
    """Of test images, other than those that DINOv2 compares with."""
    (images, labels), file = fashion.load("t10k"), folder / "samples.npy"
    np.save(file, np.concatenate([images[labels == label][: SAMPLES // 10] for label in range(10)]))
    return classified(file) | dino.distances_of(file)


def run_side(folder: Path, side: str, seconds: float, seed: int) -> dict:
    train, sample = SIDES[side]
    stage(folder, "settings", lambda: recipes.RECIPES[side] | {"seed": seed})
    vae = stage(folder, "train-vae", lambda: train(folder, "vae", recipes.VAE_SHARE * seconds))
    dalle = stage(folder, "train-dalle", lambda: train(folder, "dalle", seconds - vae["seconds"]))
    return stage(folder, "scores", lambda: scores(folder, sample)) | {"vae": vae, "dalle": dalle}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "quality", help="delete it to start afresh")
    parser.add_argument("--minutes", type=float, default=20, help="of training for each side")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=list(SIDES))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not fashion.FOLDER.exists():
        raise SystemExit("This needs Fashion-MNIST: apt-get install dataset-fashion-mnist")
    check_installed()
    out = args.out.absolute()
    stage(out, "dataset", lambda: our_side.build_dataset(out))
    real = stage(out / "real", "scores", lambda: real_scores(out / "real"))
    columns, seconds = {}, 60 * args.minutes
    for side in args.sides:
        columns[side] = found = run_side(out / f"{side}-{args.minutes:g}-{args.seed}", side, seconds, args.seed)
        # Our step counts are estimates. Where they ran over, the peer gets as long.
        seconds = max(seconds, found["vae"]["seconds"] + found["dalle"]["seconds"])
    print_table(columns | {"Real test images": real}, ROWS)
    print(f"\nThe classifier's test accuracy is {real['judge_accuracy']:.1%}. Each side's folder in {out} has a sheet.")
