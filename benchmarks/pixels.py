"""How close pictures are to others. This file is also read in the peers' environment."""

import numpy as np


def psnr(images: np.ndarray, originals: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.mean((images.astype(np.float32) - originals) ** 2)))


def nearest(samples: np.ndarray, real: np.ndarray) -> np.ndarray:
    """For each sample, the index of the real image with the least squared difference from it."""
    rows = real.reshape(len(real), -1).astype(np.float64)
    return (np.square(rows).sum(1) - 2 * (samples.reshape(len(samples), -1) @ rows.T)).argmin(1)
