"""Batches for both models. Pure tf.data, because on a pod this runs on a remote worker."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from mesh_dalle.config.extent import Extent
from mesh_dalle.config.networks import describe
from mesh_dalle.config.schema import Config, DalleConfig, VaeConfig
from mesh_dalle.datasets import order
from mesh_dalle.datasets.splits import SplitFiles, Splits
from mesh_dalle.runtime.compat import tf, tf2

Features = dict[str, tf.Tensor]
CAPTION_FEATURES = ("caption", "more_captions", "more_caption_lengths")
RECORD = "record"  # in a batch to encode: what each image came in, which the devices never see
_AT_ONCE = 64  # examples that may be decoded side by side, as far as the host has cores
# Otherwise tf.data rewrites the source of every function that it maps, which is slow and is not needed here.
_as_written = tf.autograph.experimental.do_not_convert


def _draws(seed: int, position: tf.Tensor) -> tf.Tensor:
    """Four numbers in [0, 1) for one example. The order's keys are positive, so these never repeat them."""
    return tf.random.stateless_uniform([4], tf.stack([tf.constant(-1 - seed, tf.int64), position]))


def _pick(draw: tf.Tensor, choices: tf.Tensor | int) -> tf.Tensor:
    return tf.minimum(tf.cast(draw * tf.cast(choices, tf.float32), tf.int32), choices - 1)


def _with_channels(image: tf.Tensor, channels: int) -> tf.Tensor:
    """From 3 or 4 to 3 or 4. What is transparent goes on white."""
    if image.shape[-1] == channels:
        return image
    if channels == 4:
        return tf.pad(image, [[0, 0], [0, 0], [0, 1]], constant_values=tf.constant(255, tf.uint8))
    rgba = tf.cast(image, tf.float32)
    return tf.saturate_cast(tf.round(255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255), tf.uint8)


def _decode(split: SplitFiles, item: tf.Tensor, config: VaeConfig) -> tf.Tensor:
    if split.kind == "image_files":
        encoded = tf.io.read_file(item)
    else:
        encoded = tf.io.parse_single_example(item, {"image": tf.io.FixedLenFeature([], tf.string)})["image"]
    sides = split.manifest.size if split.manifest else (None, None)

    def decoded(channels: int) -> tf.Tensor:
        image = tf.ensure_shape(tf.io.decode_image(encoded, channels, expand_animations=False), [*sides, channels])
        return _with_channels(image, max(3, config.n_channels))

    if split.manifest:
        return decoded(4 if split.manifest.transparent else 3)
    return tf.cond(tf.equal(tf.strings.substr(encoded, 1, 3), "PNG"), partial(decoded, 4), partial(decoded, 3))


def _resized(image: tf.Tensor, size: Extent, method: str) -> tf.Tensor:
    x = tf.cast(image, tf.float32)
    if is_transparent := image.shape[-1] == 4:  # so that the colour under a clear pixel leaves no fringe
        x = tf.concat([x[..., :3] * x[..., 3:], x[..., 3:]], -1)
    # Enlarging needs no antialiasing, and the plain kernel is several times as fast.
    resize = partial(tf2.image.resize, x, size, method)
    x = tf.cond(tf.shape(x)[0] > size.height, lambda: resize(antialias=True), resize)
    if is_transparent:
        x = tf.concat([x[..., :3] / tf.maximum(x[..., 3:], 0.1), x[..., 3:]], -1)
    return tf.saturate_cast(x + 0.5, tf.uint8)


def _cropped(
    image: tf.Tensor, split: SplitFiles, config: VaeConfig, smallest: float = 1.0, draws: tf.Tensor | None = None
) -> tf.Tensor:
    """The largest central part of the VAE's shape or, with draws, any whose sides are `smallest` of its or more."""
    size = config.dataset.size
    if draws is not None or image.shape[:2] != size:
        all_rows, all_columns = tf.unstack(tf.shape(image)[:2])
        height = tf.clip_by_value(all_columns * size.height // size.width, 1, all_rows)
        if draws is not None:
            height -= _pick(draws[0], tf.cast(tf.cast(height, tf.float32) * (1 - smallest), tf.int32) + 1)
        width = tf.clip_by_value(height * size.width // size.height, 1, all_columns)
        top, left = (all_rows - height) // 2, (all_columns - width) // 2
        if draws is not None:
            top, left = _pick(draws[1], all_rows - height + 1), _pick(draws[2], all_columns - width + 1)
        method = "nearest" if split.manifest and split.manifest.is_pixel_art else "bilinear"
        image = _resized(image[top : top + height, left : left + width], size, method)
    if config.n_channels == 1:
        luma = tf.tensordot(tf.cast(image, tf.float32), [[0.299], [0.587], [0.114]], 1)
        image = tf.saturate_cast(luma + 0.5, tf.uint8)
    return tf.ensure_shape(image, [*size, config.n_channels])


def _image_example(config: VaeConfig, split: SplitFiles, item: tf.Tensor, draws: tf.Tensor | None) -> Features:
    smallest = config.dataset.random_crop
    image = _cropped(_decode(split, item, config), split, config, smallest, draws if smallest < 1 else None)
    if draws is not None and config.dataset.random_flip:
        image = tf.cond(draws[3] < 0.5, lambda: tf.reverse(image, [1]), lambda: image)
    return {"image": image}


def _token_example(config: DalleConfig, record: tf.Tensor, draws: tf.Tensor | None) -> Features:
    """One caption and one crop: drawn, or else the first of each."""
    lists = {name: tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True) for name in CAPTION_FEATURES}
    crops = tf.io.FixedLenFeature([config.crops_per_image, config.grid.area], tf.int64)
    parsed = tf.io.parse_single_example(record, lists | {"tokens": crops})
    caption, tokens = parsed["caption"], parsed["tokens"][0]
    if draws is not None:
        edges = tf.cumsum(tf.concat([[0, tf.size(caption, out_type=tf.int64)], parsed["more_caption_lengths"]], 0))
        choice = _pick(draws[0], tf.size(edges) - 1)
        caption = tf.concat([caption, parsed["more_captions"]], 0)[edges[choice] : edges[choice + 1]]
        tokens = parsed["tokens"][_pick(draws[1], config.crops_per_image)]
    padding = tf.fill([config.text_seq_len], config.text_vocab_size - 1)
    text = tf.concat([tf.cast(caption, tf.int32), padding], 0)[: config.text_seq_len]
    return {"text": tf.ensure_shape(text, [config.text_seq_len]), "tokens": tf.cast(tokens, tf.int32)}


def _example_reader(config: Config, split: SplitFiles) -> Callable[[tf.Tensor, tf.Tensor | None], Features]:
    return partial(_image_example, config, split) if isinstance(config, VaeConfig) else partial(_token_example, config)


def _ahead(batches: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1  # examples are decoded side by side instead
    options.autotune.enabled = (
        False  # its thread may sleep through the dataset's close, which then waits up to a minute
    )
    return batches.prefetch(2).with_options(options)


def _padded_batches(examples: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Batches of a fixed size, as a TPU needs. `weight` is 0 for the rows that fill the last one."""

    def pad(batch: Features) -> Features:
        rows = tf.shape(next(iter(batch.values())))[0]
        padded = {
            name: tf.ensure_shape(tf.pad(x, [[0, size - rows]] + [[0, 0]] * (x.shape.rank - 1)), [size, *x.shape[1:]])
            for name, x in batch.items()
        }
        return padded | {"weight": tf.cast(tf.range(size) < rows, tf.float32)}

    return _ahead(examples.batch(size).map(pad))


def _only_rows(numbered: tf.data.Dataset, batch_size: int, rows: Sequence[int] | None) -> tf.data.Dataset:
    """Of (position, item) pairs, before they are decoded."""
    if rows is None:
        return numbered
    is_wanted = tf.scatter_nd([[row] for row in rows], [1] * len(rows), [batch_size]) > 0
    return numbered.filter(lambda position, _: tf.gather(is_wanted, position % batch_size))


def _weights(config: Config) -> list[float]:
    return [1.0, *config.dataset.mix.values()]


@_as_written
def training_batches(
    config: Config, data: Splits, first_step: int, rows: Sequence[int] | None = None
) -> tf.data.Dataset:
    """Images for a VAE, or token caches' records for a transformer, from the batch of step `first_step` on."""
    readers, size = [_example_reader(config, split) for split in data.for_training], config.train_batch_size

    def read(position: tf.Tensor, item: Any) -> Features:
        draws = _draws(config.seed, position)
        if not data.mixed:
            return readers[0](item, draws)
        return tf.switch_case(tf.cast(item[0], tf.int32), [partial(reader, item[1], draws) for reader in readers])

    if data.mixed:
        records = order.mixed(data.for_training, _weights(config), config.seed, first_step * size)
    else:
        records = order.shuffled(data.train, config.seed, first_step * size)
    examples = _only_rows(records, size, rows).map(read, _AT_ONCE)
    return _ahead(examples.batch(len(rows) if rows else size, drop_remainder=True))


@_as_written
def files_read_at(config: Config, data: Splits, step: int) -> tf.data.Dataset:
    """The `paths` of each window that a step's batch starts in, and those of the two that may be read ahead."""
    starts = zip(data.for_training, order.taken_before(_weights(config), step * config.train_batch_size), strict=True)
    windows = (order.windows_from(split, config.seed, start).take(3) for split, start in starts)
    return reduce(tf.data.Dataset.concatenate, (x.map(lambda _, __, paths, *___: {"paths": paths}) for x in windows))


@_as_written
def random_batches(config: Config) -> tf.data.Dataset:
    """One batch of noise over and over, for timing a step."""
    rng, size = np.random.default_rng(0), config.train_batch_size
    batch = {
        name: rng.integers(0, 256, [size, *shape], kind) for name, (shape, kind) in describe(config).inputs.items()
    }
    return tf.data.Dataset.from_tensors(batch).repeat()


@_as_written
def evaluation_batches(
    config: Config, split: SplitFiles, batch_size: int, rows: Sequence[int] | None = None
) -> tf.data.Dataset:
    read, records = _example_reader(config, split), _only_rows(order.in_sequence(split).enumerate(), batch_size, rows)
    batches = _padded_batches(
        records.map(lambda _, item: read(item, None), _AT_ONCE), len(rows) if rows else batch_size
    )
    if rows is None:
        return batches
    # The last batch may hold none of these rows, and every host must run it all the same.
    empty = {name: tf.zeros(spec.shape, spec.dtype) for name, spec in batches.element_spec.items()}
    return batches.concatenate(tf.data.Dataset.from_tensors(empty))


@_as_written
def encoding_batches(
    vae: VaeConfig, config: DalleConfig, split: SplitFiles, shards: Sequence[int], batch_size: int
) -> tf.data.Dataset:
    """`crops_per_image` crops of each image in some shards, the central one first, whichever others are asked for."""

    def numbered(shard: tf.Tensor, path: tf.Tensor) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(path).enumerate(shard * 2**32)

    def crops(position: tf.Tensor, record: tf.Tensor) -> Features:
        image, smallest = _decode(split, record, vae), config.dataset.random_crop
        others = [
            _cropped(image, split, vae, smallest, _draws(crop, position)) for crop in range(1, config.crops_per_image)
        ]
        return {
            "image": tf.stack([_cropped(image, split, vae), *others]),
            RECORD: tf.stack([record, *[""] * len(others)]),
        }

    files = tf.data.Dataset.from_tensor_slices((tf.constant(shards, tf.int64), [split.files[i].path for i in shards]))
    return _padded_batches(files.flat_map(numbered).map(crops, _AT_ONCE).unbatch(), batch_size)
