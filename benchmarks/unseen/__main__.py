"""Trains `vae_small` and `dalle_small`, and has them draw pairs of words that they never saw together."""

import argparse
import time
from pathlib import Path

import numpy as np

import mesh_dalle
from benchmarks import commands
from benchmarks.peer_environment import ROOT
from benchmarks.pixels import psnr
from benchmarks.stages import print_table, stage
from benchmarks.unseen import skin_tones
from benchmarks.unseen.skin_tones import Emoji
from mesh_dalle.datasets.sheets import contact_sheet, png_bytes

GUIDANCE, DRAWS, SHOWN = 2, 2, 12
ROWS = [
    ("Unseen pairs drawn right", "{right:.1%}"),
    ("The gesture alone, and the tone alone", "{gesture:.0%}, {tone:.0%}"),
    ("Seen pairs drawn right", "{seen:.0%}"),
    ("PSNR of the unseen images' reconstructions", "{psnr_db:.1f} dB"),
    ("VAE training", "{vae[seconds]:.0f} s, {vae[steps]:,} steps"),
    ("Transformer training", "{dalle[seconds]:.0f} s, {dalle[steps]:,} steps"),
]


def train(run: Path, settings: dict) -> dict:
    started, kind = time.monotonic(), "vae" if run.name == "vae" else "dalle"
    commands.run(f"train-{kind}", "--model", f"{kind}_small", "--new", "--yes", settings=settings | {"model_path": run})
    return {"seconds": time.monotonic() - started, "steps": commands.logged(run)[-1]["step"]}


def score(run: Path, seen: list[Emoji], unseen: list[Emoji]) -> dict:
    """On every unseen pair, and on as many seen ones. The sheet has real images above samples of unseen pairs."""
    model, real, known = (
        mesh_dalle.load(run, predict_batch_size=100),
        skin_tones.images(unseen),
        seen[:: len(seen) // len(unseen)],
    )
    of_known, of_new = (model.generate([x.caption for x in part], DRAWS, guidance=GUIDANCE) for part in (known, unseen))
    rows = np.linspace(0, len(unseen) - 1, SHOWN).astype(int)
    sheet = contact_sheet([*real[rows], *of_new[rows * DRAWS]], [""] * 2 * SHOWN, SHOWN)
    run.with_suffix(".png").write_bytes(png_bytes(sheet))
    recalled = skin_tones.shares_right(of_known, known)["right"]
    rebuilt = psnr(model.decode(model.encode(real)), real)
    return skin_tones.shares_right(of_new, unseen) | {"seen": recalled, "psnr_db": rebuilt}


def one_seed(out: Path, seed: int, seen: list[Emoji], unseen: list[Emoji]) -> dict:
    folder, settings = out / f"seed-{seed}", {"dataset.train_path": out / "dataset", "seed": seed}
    vae = stage(folder, "train-vae", lambda: train(folder / "vae", settings))
    dalle = stage(folder, "train-dalle", lambda: train(folder / "dalle", settings | {"vae_model": folder / "vae"}))
    return stage(folder, "samples", lambda: score(folder / "dalle", seen, unseen)) | {"vae": vae, "dalle": dalle}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "unseen", help="delete it to start afresh")
    parser.add_argument("--split", choices=skin_tones.SPLITS, default="reported")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    out, (seen, unseen) = args.out.absolute() / args.split, skin_tones.seen_and_unseen(args.split)
    stage(out, "dataset", lambda: skin_tones.build_dataset(seen, out / "dataset"))
    print_table({f"Seed {seed}": one_seed(out, seed, seen, unseen) for seed in args.seeds}, ROWS)
    print(f"\nEach seed's sheet is dalle.png, in its folder in {out}.")
