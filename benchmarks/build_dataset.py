"""Times `build-dataset`, start-up included: against a one-core OpenCV loop, and on ten times the rows.

python -m benchmarks.build_dataset [--photos N] [--rows N]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

WORKERS = 2
DISTINCT_IMAGES = 200
PHOTO_SIZE, SMALL_SIZE = 256, 32


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # well under seconds x workers, they show that something else had the cores
    megabytes: float = 0  # the peak resident size of the command's largest process


def photo(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Noise at every scale, which compresses about as a photograph does."""
    layers = (rng.normal(0, 25, (height // step + 1, width // step + 1, 3)) for step in (2, 8, 32, 128))
    total = sum(
        cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) * weight
        for layer, weight in zip(layers, (0.3, 0.6, 1, 1.4), strict=True)
    )
    return np.clip(128 + total, 0, 255).astype(np.uint8)


def write_source(folder: Path, rows: int, width: int, height: int) -> Path:
    """A caption list with a file for each row. Most are hard links, to spare the disk."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("etaoinshrdlucmfw"), rng.integers(2, 9))) for _ in range(10_000)]
    folder.mkdir()
    with open(folder / "captions.jsonl", "w") as listing:
        for row in range(rows):
            if row < DISTINCT_IMAGES:
                cv2.imwrite(str(folder / f"{row}.jpg"), photo(rng, width, height), (cv2.IMWRITE_JPEG_QUALITY, 90))
            else:
                os.link(folder / f"{row % DISTINCT_IMAGES}.jpg", folder / f"{row}.jpg")
            caption = " ".join(words[rank % len(words)] for rank in rng.zipf(1.2, 10))
            print(json.dumps({"image_path": f"{row}.jpg", "caption": caption}), file=listing)
    return folder / "captions.jsonl"


def time_opencv(folder: Path, rows: int) -> Cost:
    cv2.setNumThreads(1)
    started, cpu_started = time.perf_counter(), time.process_time()
    for row in range(rows):
        image = cv2.imread(str(folder / f"{row}.jpg"))
        height, width = image.shape[:2]
        centre = image[:, (width - height) // 2 : (width + height) // 2]
        cv2.imencode(".jpg", cv2.resize(centre, (PHOTO_SIZE, PHOTO_SIZE), interpolation=cv2.INTER_AREA))
    return Cost(time.perf_counter() - started, time.process_time() - cpu_started)


def time_build(listing: Path, rows: int, image_size: int) -> Cost:
    out = listing.parent.with_name("dataset")
    options = ["--out", str(out), "--image-size", str(image_size), "--workers", str(WORKERS), "--max-skipped", "0"]
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        build = subprocess.Popen([sys.executable, "-m", "mesh_dalle", "build-dataset", listing, *options], stderr=log)
        _, status, usage = os.wait4(build.pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        if status:
            sys.exit(log.read())
    shards = json.loads((out / "manifest.json").read_text())["shards"]
    assert sum(shard["records"] for split in shards.values() for shard in split) == rows
    shutil.rmtree(out)
    return Cost(
        seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--photos", type=int, default=10_000, help="640x480 JPEGs to convert (default: %(default)s)")
    parser.add_argument("--rows", type=int, default=20_000, help="small images, then ten times (default: %(default)s)")
    args = parser.parse_args()

    def report(job: str, rows: int, cost: Cost) -> None:
        times = f"{cost.seconds:>9.1f}{cost.cpu_seconds:>9.1f}{rows / cost.seconds:>10,.0f}"
        print(f"{job:<44}{rows:>9,}{times}{round(cost.megabytes) or '':>9}", flush=True)

    print(f"{'':<44}{'images':>9}{'seconds':>9}{'of CPU':>9}{'a second':>10}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        listing = write_source(Path(scratch, "photos"), args.photos, 640, 480)
        baseline = time_opencv(listing.parent, args.photos)
        report(f"640x480 to {PHOTO_SIZE}: OpenCV loop, one core", args.photos, baseline)
        photos = time_build(listing, args.photos, PHOTO_SIZE)
        report(f"640x480 to {PHOTO_SIZE}: build-dataset, {WORKERS} workers", args.photos, photos)
        scaling = []
        for rows in (args.rows, 10 * args.rows):
            scaling.append(time_build(write_source(Path(scratch, str(rows)), rows, 48, 36), rows, SMALL_SIZE))
            report(f"48x36 to {SMALL_SIZE}: build-dataset, {WORKERS} workers", rows, scaling[-1])
    seconds, _, memory = np.divide(scaling[1], scaling[0])
    speed = baseline.seconds / photos.seconds
    print(f"\nbuild-dataset runs at {speed:.2f} times the OpenCV loop's rate (target: 1.5 or more).")
    print(f"Ten times the rows take {seconds:.1f} times as long and {memory:.2f} times the memory (limits: 11, 1.3).")


if __name__ == "__main__":
    main()
