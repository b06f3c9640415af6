from pathlib import Path

import harness
import numpy as np
import pytest
import shapes

from mesh_dalle.datasets import input_fns, order, records
from mesh_dalle.datasets.sheets import png_bytes
from mesh_dalle.datasets.splits import File, SplitFiles, Splits
from mesh_dalle.runtime.compat import cpu_session, tf


def split_of(folder, shards):
    written = [records.write_shard(str(folder), f"{number}.tfrecords", shard) for number, shard in enumerate(shards)]
    return SplitFiles("train", "records", tuple(File(f"{folder}/{s.file}", s.records, s.bytes) for s in written))


def numbered(folder, sizes):
    edges = np.cumsum([0, *sizes])
    return split_of(folder, [[b"%04d" % n for n in range(edges[i], edges[i + 1])] for i in range(len(sizes))])


def first(dataset, count):
    return tf.data.experimental.get_single_element(dataset.batch(count).take(1))


def read(split, seed, start, count, window_bytes):
    positions, items = harness.evaluate_tf(lambda: first(order.shuffled(split, seed, start, window_bytes), count))
    assert positions.tolist() == list(range(start, start + count))
    return [int(item) for item in items]


WINDOWS = {  # the shards' records, of 20 bytes each, and a window's bytes
    "one record": ([1], 1),
    "one shard": ([7], 600),
    "a shard in each window": ([2, 1, 5], 1),
    "one window": ([3, 1, 4, 2], 600),
    "even windows": ([2, 2, 2, 2], 80),
    "uneven windows": ([1, 7, 2, 1, 3], 280),
}


@pytest.mark.parametrize(("sizes", "window_bytes"), WINDOWS.values(), ids=WINDOWS)
def test_a_resumed_order_is_the_unbroken_one_and_each_epoch_holds_every_example_once(tmp_path, sizes, window_bytes):
    split, total = numbered(tmp_path, sizes), sum(sizes)
    with tf.Graph().as_default(), cpu_session() as session:  # one graph, since it costs as much as 30 runs
        seed, start = tf.placeholder(tf.int64, []), tf.placeholder(tf.int64, [])
        rest = first(order.shuffled(split, seed, start, window_bytes), 3 * total - start)
        for value in (0, 2**31 - 1):
            _, unbroken = session.run(rest, {seed: value, start: 0})
            assert (np.sort(unbroken.astype(int).reshape(3, total)) == np.arange(total)).all()
            for position in range(3 * total):
                positions, items = session.run(rest, {seed: value, start: position})
                assert positions.tolist() == list(range(position, 3 * total))
                assert items.tolist() == unbroken[position:].tolist()


def test_shuffling_mixes_shards_and_differs_by_epoch_and_seed(tmp_path):
    split = numbered(tmp_path, [100] * 10)
    one, two = np.reshape(read(split, 0, 0, 2000, order.WINDOW_BYTES), [2, -1])
    for other in (np.arange(1000), two, read(split, 1, 0, 1000, order.WINDOW_BYTES), np.roll(one, 1)):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.1
    assert len(set(one[:50] // 100)) >= 9


def test_resuming_late_reads_only_the_shard_that_it_resumes_in(tmp_path):
    split, start = numbered(tmp_path, [10] * 8), 80 * 10**9 + 53
    expected = read(split, 0, start, 5, window_bytes=1)
    for number, file in enumerate(split.files):
        if number != expected[0] // 10:
            Path(file.path).unlink()
    assert read(split, 0, start, 5, window_bytes=1) == expected


def test_each_epoch_draws_one_of_an_images_captions_and_crops(tmp_path):
    captions = {"caption": [1], "more_captions": [2, 3, 4, 5, 6, 7, 8, 9], "more_caption_lengths": [2, 6]}
    split = split_of(tmp_path, [[records.encode_example(captions | {"tokens": [10, 11]})]])
    config = harness.dalle_config(image_grid=1, crops_per_image=2, dataset={"train_path": "x", "random_crop": 0.9})
    found = harness.evaluate_tf(
        lambda: first(input_fns.training_batches(config, Splits(split, None), 0).unbatch(), 600)
    )
    texts, counts = np.unique(found["text"], axis=0, return_counts=True)
    assert texts.tolist() == [[1, 149, 149, 149, 149], [2, 3, 149, 149, 149], [4, 5, 6, 7, 8]] and counts.min() > 160
    assert 250 < (found["tokens"] == 10).sum() == 600 - (found["tokens"] == 11).sum() < 350


def test_training_crops_and_flips_while_evaluation_does_not(tmp_path):
    ramp = np.broadcast_to(np.arange(0, 256, 16, np.uint8)[:, None], [shapes.SIZE, shapes.SIZE, 3])
    split = split_of(tmp_path, [[records.encode_example({"image": png_bytes(np.array(ramp))})]])
    config = harness.vae_config(dataset={"train_path": "x", "image_size": 16, "random_crop": 0.5, "random_flip": True})
    rows = harness.evaluate_tf(
        lambda: first(input_fns.training_batches(config, Splits(split, None), 0).unbatch(), 200)
    )["image"][:, 0, :, 0]
    spans = rows[:, -1].astype(int) - rows[:, 0]
    assert 70 < (spans < 0).sum() < 130 and (abs(spans).min(), abs(spans).max()) == (112, 240)
    batch = harness.evaluate_tf(lambda: first(input_fns.evaluation_batches(config, split, 2).unbatch(), 2))
    np.testing.assert_array_equal(batch["image"][0], ramp)
    assert batch["weight"].tolist() == [1, 0]
