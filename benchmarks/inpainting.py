"""Has `dalle_small` redraw the top halves of emoji with no caption, with `infill` and without it."""

import argparse
from pathlib import Path

import numpy as np

import mesh_dalle
from benchmarks.peer_environment import ROOT
from benchmarks.stages import print_table, stage
from benchmarks.unseen import __main__ as unseen_pairs
from benchmarks.unseen import skin_tones
from mesh_dalle.datasets.sheets import comparison_sheet, png_bytes

TOP = np.indices([skin_tones.SIZE] * 2)[0] < skin_tones.SIZE // 2
ROWS = [
    ("Error on training pictures: mean absolute, root mean square", "{seen[0]:.1f}, {seen[1]:.1f}"),
    ("Error on held-out pictures", "{unseen[0]:.1f}, {unseen[1]:.1f}"),
    ("Ordinary samples: unseen pairs drawn right", "{samples[right]:.1%}"),
    ("Seen pairs drawn right", "{samples[seen]:.1%}"),
    ("Transformer training", "{training[seconds]:.0f} s"),
]


def errors(run: Path, pictures: dict[str, np.ndarray]) -> dict:
    model, found = mesh_dalle.load(run), {}
    for name, real in pictures.items():
        made = np.concatenate([model.generate("", inpaint=x, mask=TOP, seed=seed) for seed, x in enumerate(real)])
        np.save(run.with_name(f"{run.name}-{name}.npy"), made)
        wrong = (made - real.astype(float))[:, TOP]
        found[name] = abs(wrong).mean(), np.sqrt(np.square(wrong).mean())
    return found


def main(out: Path) -> None:
    seen, unseen = skin_tones.seen_and_unseen("reported")
    stage(out, "dataset", lambda: skin_tones.build_dataset(seen, out / "dataset"))
    usual, folder = unseen_pairs.one_seed(out, 0, seen, unseen), out / "seed-0"
    settings = {"dataset.train_path": out / "dataset", "vae_model": folder / "vae", "infill": 0}
    raster = {
        "training": stage(folder, "train-raster", lambda: unseen_pairs.train(folder / "raster", settings)),
        "samples": stage(folder, "raster-samples", lambda: unseen_pairs.score(folder / "raster", seen, unseen)),
    }
    pictures = {"seen": skin_tones.images(seen[:: len(seen) // len(unseen)]), "unseen": skin_tones.images(unseen)}
    columns = {"dalle": {"training": usual["dalle"], "samples": usual}, "raster": raster}
    for name, figures in columns.items():
        figures |= stage(folder, f"{name}-errors", lambda name=name: errors(folder / name, pictures))
    print_table(dict(zip(["As shipped", "`infill=0`"], columns.values(), strict=True)), ROWS)
    rows = {"Held out": pictures["unseen"], "Given": np.where(TOP[..., None], np.uint8(128), pictures["unseen"])}
    rows |= {
        x: np.load(folder / f"{y}-unseen.npy") for x, y in {"Without infill": "raster", "With infill": "dalle"}.items()
    }
    rows, model = {label: images[::19] for label, images in rows.items()}, mesh_dalle.load(folder / "dalle")
    told = zip(unseen[::19], rows["Held out"], strict=True)
    captioned = np.concatenate([model.generate(x.caption, inpaint=y, mask=TOP, guidance=2) for x, y in told])
    sheet = comparison_sheet([*rows.items(), ("With infill and the caption", captioned)], [""])
    (folder / "inpainting.png").write_bytes(png_bytes(sheet))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "unseen", help="shared with benchmarks.unseen")
    main(parser.parse_args().out.absolute() / "reported")
