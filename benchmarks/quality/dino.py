"""The distances of `evaluate --quality`, for samples that either side has saved."""

from pathlib import Path

import numpy as np

from benchmarks.quality import fashion
from mesh_dalle.config.quality import FEATURE_JUDGE
from mesh_dalle.inference import distances
from mesh_dalle.inference.judges import FeatureJudge

SAMPLES = 1000


def distances_of(file: Path) -> dict:
    """From the last test images."""
    judge, images = FeatureJudge(FEATURE_JUDGE), np.load(file)
    real = judge.cached_features(fashion.load("t10k")[0][-SAMPLES:])
    made = judge.features(images)
    return {"dino_frechet": distances.frechet(made, real), "dino_kernel": distances.kernel(made, real)}
