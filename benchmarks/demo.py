"""Times the demo, and checks what it learnt on all its captions: python -m benchmarks.demo [DIR]"""

import argparse
import tempfile
import time
from pathlib import Path

import mesh_dalle
from benchmarks import commands, emoji
from mesh_dalle.engines.choice import ENGINES
from mesh_dalle.runs import checkpoints

SAMPLING = {
    "A plain draw": {},
    **{f"`--guidance {guidance}`": {"guidance": guidance} for guidance in (2, 3, 5)},
    "`--guidance 3 --plausibility 0`": {"guidance": 3, "plausibility": 0},
    "`--best-of 4`": {"best_of": 4},
}
WORDINGS = ["a {}", "the {}", "{}.", "{}!", "a picture of {}", "an emoji of the {}", "{}, please", "{} on its own"]


def compare_sampling(run: Path, engine: str) -> None:
    half, *_, last = checkpoints.steps_in(str(run))
    models = [emoji.load(run / f"model.ckpt-{step}", engine) for step in (last, half)]
    commands.print_header("Sampling", f"Step {last}", f"Step {half}")
    for name, settings in SAMPLING.items():
        commands.print_row(name, *(f"{emoji.drawn_right(x, emoji.CAPTIONS, **settings):.1%}" for x in models))


def compare_wordings(model: mesh_dalle.Model) -> None:
    commands.print_header("Prompt", "Drawn right")
    for wording in WORDINGS:
        prompts = [wording.format(caption) for caption in emoji.CAPTIONS]
        commands.print_row(wording.format("red apple"), f"{emoji.drawn_right(model, prompts):.1%}")


def main(out: Path, engine: str, seed: int) -> None:
    started = time.monotonic()
    commands.run("demo", "--out", out, "--engine", engine, settings={"seed": seed})
    seconds, vae = time.monotonic() - started, commands.figures("evaluate", out / "vae", "--engine", engine)
    median = emoji.median_psnr(model := emoji.load(out / "dalle", engine), guidance=2)
    commands.print_header("Seconds", "The VAE's PSNR", "The median sample's, with `--guidance 2`")
    commands.print_row(f"{seconds:.0f}", f"{vae['psnr_db']:.1f} dB", f"{median:.1f} dB")
    compare_sampling(out / "dalle", engine)
    compare_wordings(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", metavar="DIR", help="keep the demo's files here")
    parser.add_argument("--engine", choices=ENGINES, default="estimator")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(args.out or scratch), args.engine, args.seed)
