"""Runs both sides one after the other, then has the judge score their samples. It takes about an hour."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import commands
from benchmarks.peer_environment import ROOT, call, peer_python
from benchmarks.quality import fashion, our_side
from mesh_dalle.console import say
from mesh_dalle.sheets import contact_sheet, png_bytes

SAMPLES, TRIAL_SAMPLES = 2000, 200
GUIDANCES = (1.0, 2.0, 3.0)
WANTED_ACCURACY = 0.9
VAE_SHARE = 0.3  # of the training time
# The best of the short trials that docs/benchmarks.md lists.
PEER_VAE_RATE, PEER_LAST_TEMPERATURE, PEER_DALLE_RATE = 8e-3, 0.5, 8e-3


def peer(*arguments: object) -> dict:
    return call(peer_python(), "quality.peer_side", *arguments)


def judged(out: Path, file: Path) -> dict:
    return call(peer_python(), "quality.judge", "score", out / "judge.pt", file)


def judge_side(out: Path, name: str, sample: Callable[[int, float, Path], object]) -> dict:
    """At the weakest guidance that reaches the wanted accuracy on a trial set, or else at the most accurate one."""
    file, trials = out / f"{name}.npz", {}
    for guidance in GUIDANCES:
        sample(TRIAL_SAMPLES, guidance, file)
        trials[guidance] = judged(out, file)["accuracy"]
        if trials[guidance] >= WANTED_ACCURACY:
            break
    guidance = max(trials, key=trials.__getitem__)
    sample(SAMPLES, guidance, file)
    first = np.load(file)["images"].reshape(10, -1, fashion.SIZE, fashion.SIZE, 1)[:, :5].swapaxes(0, 1)
    sheet = contact_sheet(list(np.concatenate(list(first))), [""] * 40 + fashion.NAMES, columns=10)
    (out / f"{name}.png").write_bytes(png_bytes(sheet))
    return judged(out, file) | {"guidance": guidance, "trials": trials}


def main(out: Path, seconds: float) -> None:
    if not fashion.FOLDER.exists():
        raise SystemExit("This needs Fashion-MNIST: apt-get install dataset-fashion-mnist")
    out.mkdir(parents=True, exist_ok=True)

    def stage(name: str, work: Callable[[], dict | None]) -> dict:
        """Kept in a file, so that an interrupted benchmark carries on."""
        if not (out / f"{name}.json").exists():
            say(f"Running {name}.")
            (out / f"{name}.json").write_text(json.dumps(work() or {}))
        return json.loads((out / f"{name}.json").read_text())

    def real_images() -> dict:
        images, labels = fashion.load("t10k")
        np.savez(out / "real.npz", images=images[:SAMPLES], labels=labels[:SAMPLES])
        return judged(out, out / "real.npz")

    for_vae, for_dalle = VAE_SHARE * seconds, (1 - VAE_SHARE) * seconds
    stage("dataset", lambda: our_side.build_dataset(out))
    real = stage("real", real_images)
    vaes = [stage("our-vae", lambda: our_side.train(out, "vae", for_vae) | our_side.measure_vae(out))]
    dalles = [stage("our-dalle", lambda: our_side.train(out, "dalle", for_dalle))]
    scores = [stage("our-samples", lambda: judge_side(out, "ours", lambda *how: our_side.sample(out, *how)))]
    # Our step counts are estimates. Where they ran over, the peer gets as long.
    for_vae, for_dalle = max(for_vae, vaes[0]["seconds"]), max(for_dalle, dalles[0]["seconds"])
    vaes += [stage("peer-vae", lambda: peer("train_vae", out, PEER_VAE_RATE, f"{for_vae}s", PEER_LAST_TEMPERATURE))]
    dalles += [stage("peer-dalle", lambda: peer("train_dalle", out, PEER_DALLE_RATE, f"{for_dalle}s"))]
    scores += [stage("peer-samples", lambda: judge_side(out, "peer", lambda *how: peer("sample", out, *how)))]

    commands.print_header("", "mesh-dalle", "DALLE-pytorch", "Real test images")
    for label, sides, pattern in [
        ("VAE training", vaes, "{seconds:.0f} s, {steps:,} steps"),
        ("Transformer training", dalles, "{seconds:.0f} s, {steps:,} steps"),
        ("Test PSNR from hard codes", vaes, "{psnr_db:.1f} dB"),
        ("Codes used", vaes, "{codes_used}"),
        ("Guidance", scores, "{guidance:g}"),
        ("Classified as their prompt", [*scores, real], "{accuracy:.1%}"),
        ("Fréchet distance", [*scores, real], "{frechet:.1f}"),
        (
            "Distance to the nearest training image: median, least",
            [*scores, real],
            "{nearest_median:.1f}, {nearest_least:.1f}",
        ),
    ]:
        commands.print_row(label, *(pattern.format(**side) for side in sides), *[""] * (3 - len(sides)))
    print(
        f"\nThe judge's test accuracy is {real['judge_accuracy']:.1%}. The sheets are ours.png and peer.png in {out}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "quality", help="delete it to start afresh")
    parser.add_argument("--minutes", type=float, default=20, help="of training for each side")
    args = parser.parse_args()
    main(args.out.absolute(), 60 * args.minutes)
