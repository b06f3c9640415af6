"""What a run makes, from the commands that users type."""

import glob
import io
import json
import re
import shutil

import harness
import numpy as np
import pytest
import reference_models
import shapes
from PIL import Image
from shapes import refusal, run

import mesh_dalle
from mesh_dalle.config import bundle
from mesh_dalle.datasets import records
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.runtime.compat import tf


def test_a_red_square_is_drawn_red_and_a_blue_circle_blue(project):
    images = mesh_dalle.load(project.dalle).generate(["red square", "blue circle"], n=8, guidance=2).astype(int)
    centres = images[:, 6:10, 6:10].mean((1, 2))
    assert abs(centres[:8] - shapes.COLOURS["red"]).max() < 60
    assert abs(centres[8:] - shapes.COLOURS["blue"]).max() < 60
    painted = (images.min(-1) < 128).sum((1, 2))
    assert np.median(painted[:8]) > np.median(painted[8:]) + 15  # a square fills its corners


def test_a_run_logs_figures_and_pictures(project, tmp_path):
    assert shapes.logged(project.dalle) == [100, 200, 300, 400]
    assert min(shapes.logged(project.dalle, "step_seconds")) > 0
    assert shapes.logged(project.vae, "reconstruction_loss")[-1] < 0.01  # 20 dB
    measured = json.loads(run("evaluate", project.vae, "--json", "--sheet", tmp_path / "sheet.png").out)
    assert shapes.logged(project.vae, "psnr_db", "evaluations.jsonl") == [pytest.approx(measured["psnr_db"])]
    assert json.loads((project.dalle / "config.json").read_text())["image_vocab_size"] == 64
    for folder, tags in [
        (project.vae, {"reconstructions", "train/codes_used", "train/perplexity", "eval/psnr_db"}),
        (project.dalle, {"samples", "train/loss", "eval/text_loss", "eval/image_loss"}),
    ]:
        events = (event for file in folder.glob("events.*") for event in tf.train.summary_iterator(str(file)))
        assert tags <= {value.tag for event in events for value in event.summary.value}


@pytest.mark.usefixtures("fake_engine")
def test_a_finished_run_exits_and_a_longer_one_goes_on_with_evaluations(project, tmp_path):
    keys = {"eval_steps": 1, "steps_per_eval": 3}
    run(*project.command("vae", tmp_path / "run", **keys))
    before = shapes.variables(tmp_path / "run")
    assert "has had its 4 steps" in run(*project.command("vae", tmp_path / "run", **keys)).err
    harness.assert_same_variables(shapes.variables(tmp_path / "run"), before)
    assert "lr_decay_end: 4 there, 6" in run(*project.command("vae", tmp_path / "run", train_steps=6, **keys)).err
    assert shapes.logged(tmp_path / "run") == [2, 4, 6]
    assert shapes.logged(tmp_path / "run", name="evaluations.jsonl") == [3, 4, 6]


@pytest.mark.usefixtures("fake_engine")
def test_the_device_and_the_time_left_are_told_long_before_the_first_log_line(project, tmp_path):
    said = run(*project.command("vae", tmp_path / "run", train_steps=7, iterations=100)).err
    assert "on the CPU" in said and "--model dalle_small" in said
    assert re.findall(r"^step (\d)/7 .* left$", said, re.MULTILINE) == ["5", "7"]
    assert shapes.logged(tmp_path / "run") == [7]


def test_a_trainer_counts_and_pays_for_text_logits_only_as_far_as_the_longest_caption(project, tmp_path, monkeypatch):
    def first_line(name):
        run(*project.command("dalle", tmp_path / name, text_seq_len=40, train_steps=2))
        return [shapes.logged(tmp_path / name, key)[0] for key in ("loss", "model_flops_per_second", "step_seconds")]

    loss, rate, seconds = first_line("cut")
    monkeypatch.setattr("mesh_dalle.training.token_cache.longest_caption", lambda split: None)
    whole_loss, whole_rate, whole_seconds = first_line("whole")
    assert loss == pytest.approx(whole_loss, rel=1e-5) and rate * seconds < 0.95 * whole_rate * whole_seconds


@pytest.mark.slow
def test_straight_through_training_keeps_its_codes_by_default_and_a_collapse_is_reported(tmp_path):
    run("build-dataset", bundle.EMOJI_CAPTIONS, "--out", tmp_path / "emoji", "--image-size", 16)

    def train(name, *settings):
        settings += (f"model_path={tmp_path / name}", f"dataset.train_path={tmp_path / 'emoji'}")
        settings += ("dataset.image_size=16", "train_gumbel_hard=true", "train_steps=200", "iterations=20")
        settings += ("eval_steps=0", "predict_steps=0", "stack_factor=4", "convblocks=[[2,96,1]]", "optimizer=adam")
        settings += ("lr=0.003", "lr_final_fraction=0.02")
        said = run("train-vae", "--model", "vae_example", *(word for text in settings for word in ("--set", text))).err
        return re.findall("codes are in use.*", said), shapes.logged(tmp_path / name, "codes_used")[-1]

    warnings, whole_batch = train("default")
    assert not warnings and whole_batch > 256
    (warning,), used = train("collapsed", "usage_weight=0")
    assert used < 32 and "a higher usage_weight, or" in warning
    warnings, in_microbatches = train("microbatches", "tokens_per_mb_per_replica=256")
    assert not warnings and in_microbatches >= 0.75 * whole_batch


@pytest.mark.as_shipped
def test_a_checkpoint_resumes_and_samples_on_another_mesh(project, tmp_path):
    keys = harness.NOISY | {"lr_decay": "none"}
    run(*project.command("dalle", tmp_path / "one", **keys))
    run(*project.command("dalle", tmp_path / "moved", train_steps=2, mesh_shape="model:2", **keys))
    run(*project.command("dalle", tmp_path / "moved", mesh_shape="data:2", **keys))
    harness.assert_same_variables(shapes.variables(tmp_path / "moved"), shapes.variables(tmp_path / "one"), 1e-4)
    on_a_mesh = mesh_dalle.load(tmp_path / "one", mesh_shape="data:2,model:2", predict_batch_size=3)
    np.testing.assert_array_equal(
        on_a_mesh.generate("red", n=5), mesh_dalle.load(tmp_path / "one").generate("red", n=5)
    )


@pytest.mark.usefixtures("fake_engine")
def test_an_unused_mesh_axis_is_reported(project, tmp_path):
    assert "1 of 2 devices are wasted" in run(*project.command("vae", tmp_path / "run", mesh_shape="model:2")).err


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_bad_shard_is_named_before_step_one(project, tmp_path, damage):
    shard = shutil.copytree(project.dataset, tmp_path / "dataset") / "train-00001.tfrecords"
    shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:-9])
    message = refusal(*project.command("vae", tmp_path / "run", dataset={"train_path": shard.parent}))
    assert str(shard) in message and damage in message
    assert not (tmp_path / "run").exists()


def test_a_glob_of_image_files_trains_a_vae_but_no_transformer(project, tmp_path):
    pattern = f"{glob.escape(str(project.source.parent))}/*.png"
    dataset = {"train_path": pattern, "image_size": 8, "random_crop": 0.7, "random_flip": True}
    assert "48 training images" in run(*project.command("vae", tmp_path / "vae", dataset=dataset, n_channels=1)).err
    assert "no captions" in refusal(*project.command("dalle", tmp_path / "dalle", dataset={"train_path": pattern}))
    assert "dataset.image_size" in refusal(*project.command("vae", tmp_path / "x", dataset={"train_path": pattern}))


def foreign_records(path, ids):
    """As another tool writes them: JPEGs of any size, and no manifest."""
    with tf.io.TFRecordWriter(str(path)) as writer:
        for width in range(20, 30):
            Image.new("RGB", (width, 24), "red").save(path.with_suffix(".jpg"))
            image = tf.train.Feature(bytes_list={"value": [path.with_suffix(".jpg").read_bytes()]})
            features = {"image": image, "caption": tf.train.Feature(int64_list={"value": ids})}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return {"train_path": f"{path.parent}/*.tfrecords", "image_size": 16}


def test_tfrecords_with_no_manifest_train_as_they_are(project, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(Tokenizer, "named", lambda name: asked.append(name) or Tokenizer.load(str(project.dataset)))
    dataset = foreign_records(tmp_path / "a.tfrecords", [5, 6, 7, 8, 9])
    run(*project.command("vae", tmp_path / "vae", dataset=dataset))
    assert "10 of 10 train captions are cut" in run(*project.command("dalle", tmp_path / "dalle", dataset=dataset)).err
    run(*project.command("dalle", tmp_path / "dalle", dataset=dataset, train_steps=5))
    assert asked == ["gpt2"]  # once: the run keeps it

    foreign_records(tmp_path / "b.tfrecords", [5, 99_999])
    assert "b.tfrecords, record 1" in refusal(*project.command("dalle", tmp_path / "other", dataset=dataset))
    (tmp_path / "b.tfrecords").write_bytes((tmp_path / "a.tfrecords").read_bytes()[:-9])
    assert "b.tfrecords is truncated" in refusal(*project.command("vae", tmp_path / "more", dataset=dataset))


def examples_in(folder):
    return [
        records.decode_example(x)
        for file in sorted(folder.glob("train-*.tfrecords"))
        for x in records.read_records(str(file))
    ]


def test_stage_two_trains_on_the_trained_vaes_tokens(project):
    originals, (cache,) = examples_in(project.dataset), project.dataset.glob("tokens-train-*")
    images = np.stack([Image.open(io.BytesIO(example["image"][0])) for example in originals])
    weights = {
        name.split("/optimizer")[0]: x for name, x in shapes.variables(project.vae).items() if name.endswith("average")
    }
    config = harness.vae_config(**shapes.VAE)
    cached = examples_in(cache)
    expected = reference_models.Vae(config, weights).logits(images).argmax(-1).reshape(len(images), -1)
    np.testing.assert_array_equal([example["tokens"] for example in cached], expected)
    assert len(np.unique(expected)) > 8
    for name in ("caption", "more_captions"):
        assert [example[name] for example in cached] == [example[name] for example in originals]


@pytest.mark.usefixtures("fake_engine")
def test_encoding_resumes_and_is_then_reused(project, tmp_path, monkeypatch):
    def command(cache):
        dataset = {"train_path": project.dataset, "eval_path": project.dataset / "train-*", "random_crop": 0.6}
        return project.command(
            "dalle", tmp_path / "run", token_cache=tmp_path / cache, crops_per_image=3, dataset=dataset
        )

    run("encode", *command("whole")[1:])
    write_shard, written = records.write_shard, []

    def fail_at_the_third(folder, name, payloads):
        written.append(name)
        if len(written) == 3:
            raise OSError(28, "No space left on device")
        return write_shard(folder, name, payloads)

    monkeypatch.setattr(records, "write_shard", fail_at_the_third)
    assert shapes.attempt("encode", *command("resumed")[1:]).status == 1
    assert "2 of " in run("encode", *command("resumed")[1:]).err
    assert written[2] == written[3] and len(set(written)) == len(written) - 1
    assert shapes.files(tmp_path / "resumed") == shapes.files(tmp_path / "whole")
    assert "Encoding" not in run(*command("resumed")).err

    crops = np.reshape([x["tokens"] for x in examples_in(next((tmp_path / "whole").iterdir()))], [-1, 3, 16])
    np.testing.assert_array_equal(
        crops[:, 0], [x["tokens"] for x in examples_in(next(project.dataset.glob("tokens-train-*")))]
    )
    assert (crops[:, 1] != crops[:, 0]).any() and (crops[:, 1] != crops[:, 2]).any()
