"""Batches for both models. Pure tf.data, because on a pod this runs on a remote worker."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from mesh_dalle.config.networks import describe
from mesh_dalle.config.schema import Config, DalleConfig, VaeConfig
from mesh_dalle.datasets import order
from mesh_dalle.datasets.splits import SplitFiles, Splits
from mesh_dalle.runtime.compat import tf, tf2

Features = dict[str, tf.Tensor]
CAPTION_FEATURES = ("caption", "more_captions", "more_caption_lengths")
RECORD = "record"  # in a batch to encode: what each image came in, which the devices never see
_AUTO = tf.data.experimental.AUTOTUNE
# Otherwise tf.data rewrites the source of every function that it maps, which is slow and is not needed here.
_as_written = tf.autograph.experimental.do_not_convert


def _draws(seed: int, position: tf.Tensor) -> tf.Tensor:
    """Four numbers in [0, 1) for one example. The order's keys are positive, so these never repeat them."""
    return tf.random.stateless_uniform([4], tf.stack([tf.constant(-1 - seed, tf.int64), position]))


def _pick(draw: tf.Tensor, choices: tf.Tensor | int) -> tf.Tensor:
    return tf.minimum(tf.cast(draw * tf.cast(choices, tf.float32), tf.int32), choices - 1)


def _on_white(png: tf.Tensor) -> tf.Tensor:
    rgba = tf.cast(tf.io.decode_png(png, 4), tf.float32)
    return tf.saturate_cast(tf.round(255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255), tf.uint8)


def _decode(split: SplitFiles, item: tf.Tensor) -> tf.Tensor:
    if split.kind == "image_files":
        encoded = tf.io.read_file(item)
    else:
        encoded = tf.io.parse_single_example(item, {"image": tf.io.FixedLenFeature([], tf.string)})["image"]

    def opaque() -> tf.Tensor:
        return tf.io.decode_image(encoded, 3, expand_animations=False)

    if split.manifest:
        return tf.ensure_shape(opaque(), [split.manifest.image_size] * 2 + [3])
    image = tf.cond(tf.equal(tf.strings.substr(encoded, 1, 3), "PNG"), lambda: _on_white(encoded), opaque)
    return tf.ensure_shape(image, [None, None, 3])


def _square(image: tf.Tensor, config: VaeConfig, smallest: float = 1.0, draws: tf.Tensor | None = None) -> tf.Tensor:
    """The central square or, with draws, any square whose side is at least `smallest` of that one's."""
    size = config.dataset.image_size
    if draws is not None or image.shape[:2] != (size, size):
        height, width = tf.unstack(tf.shape(image)[:2])
        side = tf.minimum(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        if draws is not None:
            side -= _pick(draws[0], tf.cast(tf.cast(side, tf.float32) * (1 - smallest), tf.int32) + 1)
            top, left = _pick(draws[1], height - side + 1), _pick(draws[2], width - side + 1)
        crop = image[top : top + side, left : left + side]
        # Enlarging needs no antialiasing, and the plain kernel is several times as fast.
        resize = partial(tf2.image.resize, crop, [size, size])
        image = tf.saturate_cast(tf.cond(side > size, lambda: resize(antialias=True), resize) + 0.5, tf.uint8)
    if config.n_channels == 1:
        luma = tf.tensordot(tf.cast(image, tf.float32), [[0.299], [0.587], [0.114]], 1)
        image = tf.saturate_cast(luma + 0.5, tf.uint8)
    return tf.ensure_shape(image, [size, size, config.n_channels])


def _image_example(config: VaeConfig, split: SplitFiles, item: tf.Tensor, draws: tf.Tensor | None) -> Features:
    smallest = config.dataset.random_crop
    image = _square(_decode(split, item), config, smallest, draws if smallest < 1 else None)
    if draws is not None and config.dataset.random_flip:
        image = tf.cond(draws[3] < 0.5, lambda: tf.reverse(image, [1]), lambda: image)
    return {"image": image}


def _token_example(config: DalleConfig, record: tf.Tensor, draws: tf.Tensor | None) -> Features:
    """One caption and one crop: drawn, or else the first of each."""
    lists = {name: tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True) for name in CAPTION_FEATURES}
    crops = tf.io.FixedLenFeature([config.crops_per_image, config.image_grid**2], tf.int64)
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
    examples = _only_rows(records, size, rows).map(read, _AUTO)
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
    batches = _padded_batches(records.map(lambda _, item: read(item, None), _AUTO), len(rows) if rows else batch_size)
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
        image, smallest = _decode(split, record), config.dataset.random_crop
        others = [_square(image, vae, smallest, _draws(crop, position)) for crop in range(1, config.crops_per_image)]
        return {"image": tf.stack([_square(image, vae), *others]), RECORD: tf.stack([record, *[""] * len(others)])}

    files = tf.data.Dataset.from_tensor_slices((tf.constant(shards, tf.int64), [split.files[i].path for i in shards]))
    return _padded_batches(files.flat_map(numbered).map(crops, _AUTO).unbatch(), batch_size)
