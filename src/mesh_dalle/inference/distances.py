"""Numbers that compare sets of pictures. A set is an array [pictures, features]."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

DISTRACTORS = 99
_BLOCK = 2048  # rows compared at once, so that memory does not grow with the square of the count


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))


def frechet(a: np.ndarray, b: np.ndarray) -> float:
    """Between Gaussians fitted to each (Heusel and others, 2017). Fewer pictures make it larger."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    # With covariances R'R and S'S, the trace of the root of their product is the sum of the singular values of RS'.
    # That stays exact with fewer pictures than features, where a matrix root does not.
    r, s = (np.linalg.qr((x - x.mean(0)) / math.sqrt(len(x) - 1), mode="r") for x in (a, b))
    spread = np.square(r).sum() + np.square(s).sum() - 2 * np.linalg.norm(r @ s.T, "nuc")
    return float(np.square(a.mean(0) - b.mean(0)).sum() + spread)


def kernel(a: np.ndarray, b: np.ndarray) -> float:
    """The squared maximum mean discrepancy with a cubic kernel (Bińkowski and others, 2018), which has no such bias."""
    a, b = a.astype(np.float64), b.astype(np.float64)

    def cubic(products: np.ndarray) -> float:
        return float(((products / a.shape[1] + 1) ** 3).sum())

    def between(x: np.ndarray, y: np.ndarray) -> float:
        return sum(cubic(x[rows] @ y[columns].T) for rows in _blocks(len(x)) for columns in _blocks(len(y)))

    within = [(between(x, x) - cubic(np.square(x).sum(1))) / (len(x) * (len(x) - 1)) for x in (a, b)]
    return sum(within) - 2 * between(a, b) / (len(a) * len(b))


def prompt_match(images: np.ndarray, prompts: np.ndarray, own: np.ndarray) -> float:
    """How often an image is nearer to prompt number `own` than to each of 99 others, or to all if there are fewer.

    This is the mean over every choice of the others, so no random draw is involved.
    """
    rivals = np.zeros(len(images), int)
    for rows in _blocks(len(images)):
        scores = images[rows] @ prompts.T
        rivals[rows] = (scores >= np.take_along_axis(scores, own[rows, None], 1)).sum(1) - 1
    return share_matched(rivals, len(prompts))


def share_matched(rivals: np.ndarray, prompts: int) -> float:
    """`prompt_match`, from the number of other prompts that each image is at least as near to."""
    others = prompts - 1
    drawn = min(DISTRACTORS, others)
    ways = sum(math.comb(others - int(count), drawn) for count in rivals)
    return ways / (math.comb(others, drawn) * len(rivals))


def chance_match(prompts: int) -> float:
    return 1 / min(prompts, DISTRACTORS + 1)


def to_nearest(pictures: np.ndarray, others: Iterable[np.ndarray], itself: np.ndarray) -> np.ndarray:
    """Each picture's root mean square difference from the nearest of `others`, which come in parts.

    `itself` is each picture's own place among them, which is passed over, or -1.
    """
    least, first = np.full(len(pictures), np.inf), 0
    for part in others:
        y = part.astype(np.float64)
        for rows in _blocks(len(pictures)):
            x = pictures[rows].astype(np.float64)
            squares = np.square(x).sum(1)[:, None] - 2 * x @ y.T + np.square(y).sum(1)
            squares[itself[rows, None] == first + np.arange(len(y))] = np.inf
            least[rows] = np.minimum(least[rows], squares.min(1))
        first += len(y)
    return np.sqrt(least.clip(0) / pictures.shape[1])
