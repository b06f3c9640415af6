"""What the losses against blur do, on crops of photographs: python -m benchmarks.sharpness DIR

It needs the `quality` extra, and Debian's mate-backgrounds, lomiri-wallpapers-16.04 and lomiri-wallpapers-20.04.
"""

import argparse
import random
import statistics
from pathlib import Path

import numpy as np
from PIL import Image

import mesh_dalle
from benchmarks import commands
from mesh_dalle.datasets.sheets import contact_sheet, png_bytes

PHOTOGRAPHS = Path("/usr/share/backgrounds")
# Under CC BY 4.0, so that the sheet can be published.
HELD_OUT = ("aitzgorri_", "friends_", "life_", "picosdeeuropa_", "Wine_")
SIZE, TRAINING_CROPS, HELD_OUT_CROPS = 64, 6000, 400
COMMON = {"train_batch_size": 16, "eval_steps": 0, "predict_steps": 0, "dataset.random_flip": True, "ema_decay": 0.99}
COMMON |= {"optimizer": "adam", "lr": 0.002}
FSQ = {"quantizer": "fsq", "lr": 0.005}
SHARP = {"perceptual_weight": 0.03, "discriminator_weight": 0.3, "discriminator_channels": 32}
VARIANTS = {
    "gumbel": {},
    "gumbel-sharp": SHARP | {"usage_weight": 0.01},
    "fsq": FSQ,
    "fsq-sharp": FSQ | SHARP,
}


def build(photographs: list[Path], count: int, out: Path) -> Path:
    rng, crops = random.Random(0), out.with_name(f"{out.name}-crops")
    if not out.exists():
        crops.mkdir(parents=True, exist_ok=True)
        for first, path in enumerate(photographs):
            photograph = Image.open(path).convert("RGB")
            photograph.thumbnail((1024, 1024))
            for number in range(first, count, len(photographs)):
                side = rng.randrange(2 * SIZE, 6 * SIZE)
                left, top = (rng.randrange(length - side) for length in photograph.size)
                crop = photograph.resize((SIZE, SIZE), Image.Resampling.LANCZOS, (left, top, left + side, top + side))
                crop.save(crops / f"{number}.png")
        commands.run("build-dataset", crops, "--no-captions", "--out", out, "--image-size", SIZE, "--eval-fraction", 0)
    return out


def main(out: Path, steps: int, names: list[str]) -> None:
    found = sorted([*PHOTOGRAPHS.glob("*_by_*.jpg"), *PHOTOGRAPHS.glob("mate/nature/*.jpg")])
    if len(held_out := [path for path in found if path.name.startswith(HELD_OUT)]) < len(HELD_OUT):
        raise SystemExit(__doc__)
    settings = COMMON | {
        "train_steps": steps,
        "dataset.train_path": build([path for path in found if path not in held_out], TRAINING_CROPS, out / "train"),
        "dataset.eval_path": build(held_out, HELD_OUT_CROPS, out / "held-out"),
    }
    rows = {"real": np.stack([Image.open(out / "held-out-crops" / f"{number}.png") for number in range(8)])}
    commands.print_header("VAE", "Fréchet distance", "Kernel distance", "PSNR", "Step")
    for name in names:
        commands.run(
            "train-vae", "--model", "vae_example", settings=settings | VARIANTS[name] | {"model_path": out / name}
        )
        report = commands.figures("evaluate", out / name, "--quality")
        _, made = report["quality"]["rows"]
        seconds = statistics.median(line["step_seconds"] for line in commands.logged(out / name))
        distances = f"{made['frechet_distance']:.0f}", f"{made['kernel_distance']:.2f}"
        commands.print_row(name, *distances, f"{report['psnr_db']:.1f} dB", f"{seconds:.2f} s")
        vae = mesh_dalle.load(out / name)
        rows[name] = vae.decode(vae.encode(rows["real"]))
    captions = [name for name, images in rows.items() for _ in images]
    (out / "sheet.png").write_bytes(png_bytes(contact_sheet(list(np.concatenate(list(rows.values()))), captions, 8)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="DIR", help="it carries on from what is there")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    main(args.out.absolute(), args.steps, args.only)
