"""Each image is read and decoded once, by the host that needs it, and only if it will be used."""

import dataclasses
import itertools
import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import shapes
from dataset_fixtures import examples, write, write_tar
from shapes import run

from mesh_dalle.config.common_keys import DatasetConfig
from mesh_dalle.datasets import input_fns, records
from mesh_dalle.datasets.splits import Splits, find_splits
from mesh_dalle.engines import host
from mesh_dalle.engines.estimator import runner
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.compat import tf


def test_encoding_reads_no_shard_again_for_its_captions(project, tmp_path, monkeypatch, engine):
    opened, read, batches = [], records.read_records, input_fns.encoding_batches

    def watched(path):
        opened.append(path)
        yield from read(path)

    def encode(cache):
        run("encode", *project.command("dalle", tmp_path / "run", token_cache=tmp_path / cache)[1:], "--engine", engine)

    monkeypatch.setattr(records, "read_records", watched)
    encode("passed")
    assert not opened
    if engine == "estimator":  # whose TPU is fed no strings
        monkeypatch.setattr(input_fns, "encoding_batches", lambda *how: batches(*how).map(runner._without_records))
        encode("read again")
        assert opened and shapes.files(tmp_path / "read again") == shapes.files(tmp_path / "passed")


@pytest.mark.usefixtures("fake_engine")
def test_training_encodes_only_the_eval_shards_that_it_reads(project, tmp_path):
    held_out = shutil.copytree(project.dataset, tmp_path / "held out", ignore=shutil.ignore_patterns("tokens-*"))
    keys = {
        "dataset": {"train_path": project.dataset, "eval_path": held_out / "train-*"},
        "token_cache": tmp_path / "cache",
    }
    shards = lambda: sorted(x.name for x in (tmp_path / "cache").glob("tokens-eval-*/*.tfrecords"))  # noqa: E731
    run(*project.command("dalle", tmp_path / "none", **keys))
    assert shards() == []
    run(*project.command("dalle", tmp_path / "some", eval_steps=2, eval_batch_size=6, **keys))
    assert shards() == ["eval-00000.tfrecords", "eval-00001.tfrecords"]
    assert shapes.logged(tmp_path / "some", "examples", "evaluations.jsonl") == [12]
    assert "2 of 4 shards are done" in run("evaluate", tmp_path / "some").err
    keys["token_cache"] = tmp_path / "at once"
    run("encode", *project.command("dalle", tmp_path / "some", **keys)[1:])
    assert shapes.files(tmp_path / "cache") == shapes.files(tmp_path / "at once")


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [2, 3, 6, 7]])
def test_a_host_decodes_only_its_own_rows_of_the_same_batches(project, monkeypatch, rows):
    config = StoredModel.open(str(project.vae)).config.model_copy(update={"train_batch_size": 8})
    train, decode, decoded = find_splits(config.dataset).train, input_fns._decode, []
    held_out = dataclasses.replace(train, files=train.files[:1])  # a batch and a part of one

    def counted(split, item, config):
        with tf.control_dependencies([tf.py_func(lambda: decoded.append(1), [], [])]):
            return decode(split, tf.identity(item), config)

    for batches in (
        partial(input_fns.training_batches, config, Splits(train, None), 3),
        partial(input_fns.evaluation_batches, config, held_out, 8),
    ):
        whole, own = (list(itertools.islice(host.read(partial(batches, rows=x)), 2)) for x in (None, rows))
        np.testing.assert_equal(own, [{name: x[rows] for name, x in batch.items()} for batch in whole])
    monkeypatch.setattr(input_fns, "_decode", counted)
    list(host.read(partial(batches, rows=rows)))
    assert len(decoded) == sum(number % 8 in rows for number in range(held_out.records)) < held_out.records


def test_after_an_append_only_the_new_shards_are_encoded(project, tmp_path):
    data = shutil.copytree(project.dataset, tmp_path / "data", ignore=shutil.ignore_patterns("tokens-*"))

    def encode(cache):
        keys = {"dataset": {"train_path": data}, "token_cache": tmp_path / cache}
        return run("encode", *project.command("dalle", tmp_path / "run", **keys)[1:]).err

    before = find_splits(DatasetConfig(train_path=str(data))).train.records
    encode("grown")
    run("build-dataset", write_tar(tmp_path / "more.tar", range(5)), "--out", data, "--append")
    added = find_splits(DatasetConfig(train_path=str(data))).train.records - before
    assert added and f"Encoding {added} train images" in encode("grown")
    recaptioned = write(
        tmp_path / "more.csv", f"{write(tmp_path / 'a.png', examples(data)[0]['image'][0])},a new caption"
    )
    run("build-dataset", recaptioned, "--out", data, "--append")
    assert "Encoding 10 train images" in encode("grown")  # the one shard that has changed
    encode("afresh")
    assert shapes.files(tmp_path / "afresh").items() < shapes.files(tmp_path / "grown").items()


@pytest.mark.usefixtures("fake_engine")
def test_a_tiny_eval_split_of_another_dataset_is_pointed_out(project, tmp_path):
    other = shutil.copytree(project.dataset, tmp_path / "other [1]", ignore=shutil.ignore_patterns("tokens-*"))
    train, held_out, _ = find_splits(DatasetConfig(train_path=str(other)))
    said = run(
        *project.command(
            "vae", tmp_path / "run", eval_steps=1, dataset={"train_path": project.dataset, "eval_path": other}
        )
    ).err
    assert f"only the eval split of {other}: {held_out.records} images" in said and "not to be trusted" in said
    advised = re.search("set dataset.eval_path to (.*)", said)[1]
    measured = run("evaluate", tmp_path / "run", "--set", f"dataset.eval_path={advised}", "--json")
    assert json.loads(measured.out)["examples"] == train.records + held_out.records
    assert "not to be trusted" not in measured.err
