"""Kills real trainers at random moments, and compares the result with an unbroken run: python -m benchmarks.soak"""

import argparse
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import commands
from mesh_dalle.compat import tf
from mesh_dalle.training import checkpoints

STEPS_PER_KILL = 24
COMMON = {"steps_per_checkpoint": 5, "max_checkpoints": 2, "iterations": 2, "train_batch_size": 8, "ema_decay": 0.9}
COMMON |= {"eval_steps": 0, "predict_steps": 0}
NOISE = {
    "vae": {"dataset.random_crop": 0.8, "dataset.random_flip": True},
    "dalle": {"n_layers": 1, "embed_dropout": 0.1, "attention_dropout": 0.1, "residual_dropout": 0.1},
}


def contents(folder: Path, step: int) -> dict[str, bytes]:
    reader = tf.train.NewCheckpointReader(checkpoints.Checkpoint(str(folder), step).prefix)
    return {name: reader.get_tensor(name).tobytes() for name in reader.get_variable_to_shape_map()}


def kill_once(command: list[str], folder: Path, moment: str, rng: random.Random) -> bool:
    """Whether the kill left a save unfinished."""
    left_earlier = set(folder.glob("*_temp"))
    before = max(checkpoints.steps_in(str(folder)), default=0)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as trainer:

        def wait_until(condition: Callable[[], object]) -> None:
            while not condition():
                if trainer.poll() is not None:
                    raise SystemExit(f"The trainer exited with status {trainer.returncode} before it was killed.")
                time.sleep(0.0005)

        if moment == "start-up":
            time.sleep(rng.uniform(0, 4))
        else:
            wait_until(lambda: max(checkpoints.steps_in(str(folder)), default=0) > before)
            time.sleep(rng.uniform(0.02, 0.15))
        if moment == "save":
            wait_until(lambda: list(folder.glob("*_temp")))
        trainer.kill()
    return bool(list(folder.glob("*_temp"))) and not (moment == "start-up" and left_earlier)


def main(scratch: Path, kills: int) -> None:
    rng, dataset, each = random.Random(0), commands.build_emoji(scratch / "emoji"), kills // 2
    steps, failed = each * STEPS_PER_KILL, False
    commands.print_header("Model", "Steps", "Kills", "Left a save unfinished", "Bit-identical", "Each log line once")
    for kind, noise in NOISE.items():
        settings = COMMON | noise | {"train_steps": steps, "dataset.train_path": dataset}
        settings |= {"vae_model": scratch / "vae-unbroken"} if kind == "dalle" else {}
        train = [f"train-{kind}", "--model", f"{kind}_demo"]
        unbroken, killed = scratch / f"{kind}-unbroken", scratch / f"{kind}-killed"
        commands.run(*train, settings=settings | {"model_path": unbroken})
        settings |= {"model_path": killed}
        moments = [rng.choice(["start-up", "step", "step", "save", "save"]) for _ in range(each)]
        torn = sum(kill_once(commands.words(*train, settings=settings), killed, moment, rng) for moment in moments)
        commands.run(*train, settings=settings)
        same = contents(killed, steps) == contents(unbroken, steps)
        once = [line["step"] for line in commands.logged(killed)] == list(range(2, steps + 1, 2))
        commands.print_row(kind, steps, each, torn, "yes" if same else "NO", "yes" if once else "NO")
        failed |= not (same and once)
    raise SystemExit(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="half for each model")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), parser.parse_args().kills)
