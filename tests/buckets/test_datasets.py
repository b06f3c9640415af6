"""Sources and shards on gs://."""

import fake_bucket
import pytest
from dataset_fixtures import (
    build,
    built,
    embedded_rows,
    examples,
    numbered,
    numbered_png,
    write,
    write_parquet,
    write_source,
    write_tar,
)
from fake_bucket import URL, Fault, Request

from mesh_dalle import storage
from mesh_dalle.config.common_keys import DatasetConfig
from mesh_dalle.datasets.splits import find_splits
from mesh_dalle.errors import UserError

NAMES = ["listed", "paired", "a.tar", "b.tar.gz", "data"]


@pytest.fixture
def sources(tmp_path, bucket):
    root = tmp_path / "source"
    listing = write_source(root / "listed", 10)
    write(listing, listing.read_text().replace('"0.png', '"./0.PNG'))
    write(root / "paired/deep/A.png", numbered_png(10))
    write(root / "paired/deep/a.txt", "picture number 10")
    write_tar(root / "a.tar", [11, 12])
    write_tar(root / "b.tar.gz", [13, 14], "gz")
    write_parquet(root / "data/a.parquet", embedded_rows([15, 16]))
    fake_bucket.upload(bucket, root, "source")
    return [f"{URL}/source/{name}" for name in NAMES]


def test_sources_of_every_kind_give_on_a_bucket_what_they_give_on_a_disk(sources, tmp_path):
    assert built(sources, f"{URL}/out") == numbered(range(17))
    assert build([tmp_path / "source" / name for name in NAMES], tmp_path / "out") == 0
    assert examples(f"{URL}/out") == examples(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["listed/3.png", "paired/deep/a.txt", "b.tar.gz", "data/a.parquet"])
def test_a_source_that_cannot_be_read_stops_the_build_and_is_not_skipped(sources, bucket, tmp_path, name):
    bucket.watch(Fault(Request("read", f"source/{name}", 1), 403, "again"))
    assert build(sources, tmp_path / "out", "--max-skipped", 1) == 1
    bucket.watch()
    assert built(sources, tmp_path / "out") == numbered(range(17))


def test_shards_are_checked_many_at_once_with_one_request_each(bucket, tmp_path):
    count = 2 * storage.REQUESTS_AT_ONCE
    assert build(write_tar(tmp_path / "a.tar", range(count)), tmp_path / "out", "--shard-size", 1) == 0
    dataset = DatasetConfig(train_path=fake_bucket.upload(bucket, tmp_path / "out", "data"))
    bucket.watch(together=storage.REQUESTS_AT_ONCE)
    assert find_splits(dataset).train.records == count
    assert sum(each.request.name.endswith(".tfrecords") for each in bucket.served()) == count
    bucket.watch()
    bucket.put({"data/train-00100.tfrecords": b"cut"})
    with pytest.raises(UserError, match=r"train-00100\.tfrecords is truncated"):
        find_splits(dataset)
    storage.remove(f"{URL}/data/train-00099.tfrecords")
    with pytest.raises(UserError, match=r"train-00099\.tfrecords is in its folder's manifest, but missing"):
        find_splits(dataset)
