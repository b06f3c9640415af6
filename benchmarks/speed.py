"""Every speed figure in one table, with the peers timed beside: python -m benchmarks.speed [PART]..."""

import os
import shutil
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

OLD_PEER, MODERN_PEER = "DALLE-pytorch", "x-transformers"


class Row(NamedTuple):
    work: str
    ours: str
    beside: str
    result: float
    pattern: str = "{:.2f}x"

    def cells(self) -> list[str]:
        return [self.work, self.ours, self.beside, self.pattern.format(self.result)]


def ours(*arguments: object) -> dict:
    return call(sys.executable, "ours", *arguments)


def faster(work: str, found: dict, other: dict, name: str) -> Row:
    seconds = found["seconds"], other["seconds"]
    return Row(work, f"{seconds[0]:.3g} s", f"{name} {seconds[1]:.3g} s", seconds[1] / seconds[0])


def on_xla(work: str, found: dict, estimator: dict) -> Row:
    return faster(f"{work}, on the XLA engine", found, estimator, "Estimator")


def share_of_matrix_rate(name: str, step: dict, matrix: dict) -> Row:
    rates = step["flops_per_second"], matrix["flops_per_second"]
    shown = (f"{rate / 1e9:.0f} GFLOP/s" for rate in rates)
    return Row(f"`{name}`, share of the matrix rate", *shown, rates[0] / rates[1], "{:.0%}")


def peer(*arguments: object) -> dict:
    return call(peer_python(), "peer", *arguments)


def modern_peer(*arguments: object) -> dict:
    return call(peer_python(), "modern_peer", *arguments)


def muon_step() -> Iterator[Row]:
    other = modern_peer("training_step", "long")
    yield faster("Training step, `long`, with Muon and rotary positions", ours("muon_step", "long"), other, MODERN_PEER)


def sampling() -> Iterator[Row]:
    found = ours("sampling")
    yield faster("Sampling 8 images of 256 tokens, with guidance", found, modern_peer("sampling"), MODERN_PEER)
    yield faster("The same", found, peer("sampling"), OLD_PEER)
    yield on_xla("The same", ours("sampling", "xla"), found)


def models() -> Iterator[Row]:
    has_bfloat16 = any(flag in Path("/proc/cpuinfo").read_text() for flag in ("avx512_bf16", "amx_bf16"))
    for shape in ("long", "example"):
        matrix, step = ours("matrix_rate"), ours("training_step", shape, "float32")
        if shape == "long":
            yield faster(
                "`long`, the paper's sparse pattern", ours("training_step", shape, "float32", "paper"), step, "dense"
            )
        else:
            yield faster("`example`, captions of 32 tokens", ours("step_with_short_captions"), step, "full ones")
        other = peer("training_step", shape, "float32")
        yield faster(f"Training step, `{shape}`, float32", step, other, OLD_PEER)
        yield share_of_matrix_rate(shape, step, matrix)
        beside = f"{OLD_PEER} {other['peak_bytes'] / 1e9:.1f} GB"
        yield Row(f"`{shape}`, peak memory", "", beside, step["peak_bytes"] / 1e9, "{:.1f} GB")
        yield on_xla(f"Training step, `{shape}`", ours("training_step", shape, "float32", "dense", "xla"), step)
        if has_bfloat16:
            arguments = "training_step", shape, "bfloat16"
            yield faster(f"Training step, `{shape}`, bfloat16", ours(*arguments), peer(*arguments), OLD_PEER)
    rates = [found["flops_per_second"] for found in (ours("matrix_rate"), peer("matrix_rate"))]
    yield Row(
        "Matrix rate", f"{rates[0] / 1e9:.0f} GFLOP/s", f"PyTorch {rates[1] / 1e9:.0f} GFLOP/s", rates[0] / rates[1]
    )
    vae_step = ours("vae_step")
    yield faster("VAE training step", vae_step, peer("vae_step"), "PyTorch")
    yield on_xla("VAE training step", ours("vae_step", "xla"), vae_step)


def _photo_dataset(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    (folder / "photos").mkdir()
    for number in range(100):
        cv2.imwrite(str(folder / "photos" / f"{number}.jpg"), photo(rng, 320, 256))
    commands.run(
        "build-dataset", folder / "photos", "--out", folder / "large", "--image-size", 256, "--eval-fraction", 0
    )
    return folder / "large"


def _seconds_to_step_one(settings: dict, *flags: str) -> float:
    shutil.rmtree(settings["model_path"])  # `--new` would try a step first, before it deletes the old run
    command = commands.words("--model", "dalle_demo", *flags, settings=settings | {"iterations": 1})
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
            steps = call(sys.executable, "inputs", "steps", folder / kind)
            yield share_of_matrix_rate(f"{kind}_demo", steps, ours("matrix_rate"))
            yield Row(f"Muon's share of a step, `{kind}_demo`", "", "", steps["muon"], "{:.1%}")
            yield Row(f"Waiting for input, `{kind}_demo`", "", "", steps["waiting"], "{:.1%}")
        rate = call(sys.executable, "inputs", "rate", _photo_dataset(folder))["images_per_second"]
        yield Row(
            "Input pipeline alone: 256-pixel JPEGs, cropped and flipped", "", "", rate, pattern="{:,.0f} images/s"
        )
        yield Row("`train_dalle.py` to the end of step 1", "", "", _seconds_to_step_one(settings), "{:.1f} s")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")
        for work in ("The same on the XLA engine", "The same again, from its compilation cache"):
            yield Row(work, "", "", _seconds_to_step_one(settings, "--engine", "xla"), pattern="{:.1f} s")
        del os.environ["JAX_COMPILATION_CACHE_DIR"]
    for work, words in (("`--help`", ["--help"]), ("A config error", ["--model", "dalle_demo", "--set", "n_layer=2"])):
        seconds = best_seconds(
            lambda words=words: subprocess.run(commands.words("train-dalle", *words), capture_output=True), 5
        )
        yield Row(work, "", "", seconds, "{:.2f} s")


def tests() -> Iterator[Row]:
    started = time.perf_counter()
    done = subprocess.run(["make", "test"], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    yield Row("`make test`", "", "", (time.perf_counter() - started) / 60, "{:.1f} min")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (muon_step, sampling, models, commands_and_input, tests)}
    commands.print_header("Work", "mesh-dalle", "Beside", "Result")
    for name in sys.argv[1:] or parts:
        for row in parts[name]():
            commands.print_row(*row.cells())
