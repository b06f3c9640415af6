"""Every speed target in one table, with DALLE-pytorch timed beside: python -m benchmarks.speed [PART]..."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks import commands
from benchmarks.build_dataset import photo
from benchmarks.peer_environment import ROOT, call, peer_python
from benchmarks.timing import best_seconds


class Row(NamedTuple):
    work: str
    ours: str
    beside: str
    result: float
    target: float | None = None
    at_least: bool = True
    pattern: str = "{:.2f}x"

    def cells(self) -> list[str]:
        cells = [self.work, self.ours, self.beside, self.pattern.format(self.result)]
        if self.target is None:
            return [*cells, "", ""]
        met = self.result >= self.target if self.at_least else self.result <= self.target
        return [
            *cells,
            f"{'≥' if self.at_least else '≤'} {self.pattern.format(self.target)}",
            "yes" if met else "**no**",
        ]


def ours(*arguments: object) -> dict:
    return call(sys.executable, "ours", *arguments)


def faster(work: str, found: dict, other: dict, target: float, name: str = "peer") -> Row:
    seconds = found["seconds"], other["seconds"]
    return Row(work, f"{seconds[0]:.3g} s", f"{name} {seconds[1]:.3g} s", seconds[1] / seconds[0], target)


def models() -> Iterator[Row]:
    def peer(*arguments: object) -> dict:
        return call(peer_python(), "peer", *arguments)

    has_bfloat16 = any(flag in Path("/proc/cpuinfo").read_text() for flag in ("avx512_bf16", "amx_bf16"))
    for shape, target in (("long", 5), ("example", 2.5)):
        rate, step = ours("matrix_rate")["flops_per_second"], ours("training_step", shape, "float32")
        if shape == "long":
            yield faster(
                "`long`, the paper's sparse pattern", ours("training_step", shape, "float32", "paper"), step, 1, "dense"
            )
        other = peer("training_step", shape, "float32")
        yield faster(f"Training step, `{shape}`, float32", step, other, target)
        rates = (f"{step['flops_per_second'] / 1e9:.0f} GFLOP/s", f"{rate / 1e9:.0f} GFLOP/s")
        yield Row(f"`{shape}`, share of the matrix rate", *rates, step["flops_per_second"] / rate, 0.75, True, "{:.0%}")
        beside = f"peer {other['peak_bytes'] / 1e9:.1f} GB"
        yield Row(f"`{shape}`, peak memory", "", beside, step["peak_bytes"] / 1e9, 3, False, "{:.1f} GB")
        if has_bfloat16:
            arguments = "training_step", shape, "bfloat16"
            yield faster(f"Training step, `{shape}`, bfloat16", ours(*arguments), peer(*arguments), target)
    rates = [found["flops_per_second"] for found in (ours("matrix_rate"), peer("matrix_rate"))]
    yield Row(
        "Matrix rate", f"{rates[0] / 1e9:.0f} GFLOP/s", f"PyTorch {rates[1] / 1e9:.0f} GFLOP/s", rates[0] / rates[1]
    )
    yield faster("Sampling 8 images of 256 tokens, with guidance", ours("sampling"), peer("sampling"), 5)
    yield faster("VAE training step", ours("vae_step"), peer("vae_step"), 1, "PyTorch")


def _photo_dataset(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    (folder / "photos").mkdir()
    for number in range(100):
        cv2.imwrite(str(folder / "photos" / f"{number}.jpg"), photo(rng, 320, 256))
    commands.run(
        "build-dataset", folder / "photos", "--out", folder / "large", "--image-size", 256, "--eval-fraction", 0
    )
    return folder / "large"


def _seconds_to_step_one(settings: dict) -> float:
    command = commands.words("--model", "dalle_demo", "--new", "--yes", settings=settings | {"iterations": 1})
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, ROOT / "train_dalle.py", *command[3:]], stderr=subprocess.PIPE) as trainer:
        next(line for line in trainer.stderr or [] if line.startswith(b"step 1/"))
        trainer.kill()
        return time.perf_counter() - started


def commands_and_input() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings: dict = {"dataset.train_path": commands.build_emoji(folder / "emoji")}
        for kind in ("vae", "dalle"):
            settings |= {"model_path": folder / kind} | ({"vae_model": folder / "vae"} if kind == "dalle" else {})
            brief = {"train_steps": 1, "eval_steps": 0, "predict_steps": 0}
            commands.run(f"train-{kind}", "--model", f"{kind}_demo", settings=settings | brief)
            share = call(sys.executable, "inputs", "waiting", folder / kind)["share"]
            yield Row(f"Waiting for input, `{kind}_demo`", "", "", share, 0.05, False, "{:.1%}")
        rate = call(sys.executable, "inputs", "rate", _photo_dataset(folder))["images_per_second"]
        yield Row(
            "Input pipeline alone: 256-pixel JPEGs, cropped and flipped", "", "", rate, pattern="{:,.0f} images/s"
        )
        yield Row(
            "`train_dalle.py` to the end of step 1", "", "", _seconds_to_step_one(settings), 15, False, "{:.1f} s"
        )
    for work, words in (("`--help`", ["--help"]), ("A config error", ["--model", "dalle_demo", "--set", "n_layer=2"])):
        seconds = best_seconds(
            lambda words=words: subprocess.run(commands.words("train-dalle", *words), capture_output=True), 5
        )
        yield Row(work, "", "", seconds, 0.5, False, "{:.2f} s")


def tests() -> Iterator[Row]:
    started = time.perf_counter()
    done = subprocess.run(["make", "test"], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    yield Row("`make test`", "", "", (time.perf_counter() - started) / 60, 12, False, "{:.1f} min")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (models, commands_and_input, tests)}
    commands.print_header("Work", "mesh-dalle", "Beside", "Result", "Target", "Met")
    for name in sys.argv[1:] or parts:
        for row in parts[name]():
            commands.print_row(*row.cells())
