"""The order of training examples: a function of the seed alone, which can be entered at any position.

Each epoch shuffles the files, deals them into windows that fit in memory, and shuffles the records of each window.
Every file's record count is known, so starting at any position reads only the window that holds it.
"""

import math
from collections.abc import Sequence

import numpy as np

from mesh_dalle.datasets.splits import SplitFiles
from mesh_dalle.runtime.compat import tf

# Changing this changes the order, and so the course of runs that are resumed.
WINDOW_BYTES = 2**29
_PARALLEL_READS = 8
_ROUND = 2**14  # examples of a mixture, after which its turns repeat


def _permutation(size: tf.Tensor, seed: int, epoch: tf.Tensor, draw: tf.Tensor | int) -> tf.Tensor:
    key = tf.stack([seed * 2**32 + epoch, tf.cast(draw, tf.int64)])
    return tf.argsort(tf.random.stateless_uniform([size], key, dtype=tf.float64), stable=True)


def in_sequence(split: SplitFiles) -> tf.data.Dataset:
    """Each record, or each image file's path, once."""
    paths = [file.path for file in split.files]
    return tf.data.TFRecordDataset(paths) if split.kind == "records" else tf.data.Dataset.from_tensor_slices(paths)


def windows_from(split: SplitFiles, seed: int, start: int, window_bytes: int = WINDOW_BYTES) -> tf.data.Dataset:
    """(epoch, number, paths, first position, end) without end, from the window that holds position `start` on."""
    paths = tf.constant([file.path for file in split.files])
    counts = tf.constant([file.records for file in split.files], tf.int64)
    files, total = len(split.files), split.records
    windows = math.ceil(files / max(1, window_bytes // max(1, *(file.bytes for file in split.files))))
    edges = tf.constant([files * window // windows for window in range(windows + 1)], tf.int64)

    def windows_of(epoch: tf.Tensor) -> tf.data.Dataset:
        order = _permutation(files, seed, epoch, 0)
        offsets = epoch * total + tf.gather(tf.pad(tf.cumsum(tf.gather(counts, order)), [[1, 0]]), edges)
        first = tf.reduce_sum(tf.cast(offsets[1:] <= start, tf.int64))
        return tf.data.Dataset.range(first, windows).map(
            lambda w: (epoch, w, tf.gather(paths, order[edges[w] : edges[w + 1]]), offsets[w], offsets[w + 1])
        )

    return tf.data.Dataset.range(start // total, 2**62).flat_map(windows_of)


def shuffled(split: SplitFiles, seed: int, start: int, window_bytes: int = WINDOW_BYTES) -> tf.data.Dataset:
    """(position, record) pairs without end, from position `start` on."""

    def load(epoch: tf.Tensor, window: tf.Tensor, items: tf.Tensor, begin: tf.Tensor, end: tf.Tensor) -> tuple:
        if split.kind == "records":
            records = tf.data.TFRecordDataset(items, num_parallel_reads=_PARALLEL_READS)
            items = tf.data.experimental.get_single_element(records.batch(end - begin, drop_remainder=True))
        resume = tf.maximum(begin, start)
        return tf.range(resume, end), tf.gather(
            items, _permutation(end - begin, seed, epoch, window + 1)[resume - begin :]
        )

    return windows_from(split, seed, start, window_bytes).map(load).prefetch(1).unbatch()


def turns(weights: Sequence[float]) -> np.ndarray:
    """Which source gives each example of a round. Each one's turns are evenly spaced, so every batch is a fair mix."""
    counts = [max(1, round(_ROUND * weight / sum(weights))) for weight in weights]
    moments = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.repeat(np.arange(len(counts)), counts)[np.argsort(moments, kind="stable")]


def taken_before(weights: Sequence[float], position: int) -> list[int]:
    """From each source of a mixture."""
    rounds, rest = divmod(position, len(sources := turns(weights)))
    return (rounds * np.bincount(sources) + np.bincount(sources[:rest], minlength=len(weights))).tolist()


def mixed(splits: Sequence[SplitFiles], weights: Sequence[float], seed: int, start: int) -> tf.data.Dataset:
    """(position, (source, record)) without end, from position `start` on. Each source keeps its own order."""
    sources = tf.data.Dataset.from_tensor_slices(np.roll(each := turns(weights), -(start % len(each)))).repeat()
    streams = [shuffled(split, seed, taken) for split, taken in zip(splits, taken_before(weights, start), strict=True)]
    records = tf.data.Dataset.choose_from_datasets(streams, sources).map(lambda _, record: record)
    return tf.data.Dataset.zip((sources, records)).enumerate(start)
