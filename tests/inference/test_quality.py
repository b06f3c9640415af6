"""`evaluate --quality`, with judges simple enough to predict. tests/extras has the real ones."""

import itertools
import json
import shutil

import numpy as np
import pytest
import shapes
from PIL import Image
from shapes import refusal, run

from mesh_dalle.inference import distances, judges, quality


class ColourJudge:
    device = "cpu"

    def __init__(self, name, gpus):
        self.name = name

    def features(self, images):
        return images[:, 6:10, 6:10].mean((1, 2)) / 255

    cached_features = features

    def text_features(self, texts, advance):
        return np.array([[colour in text for colour in shapes.COLOURS] for text in texts], float)


@pytest.fixture
def evaluate(monkeypatch, tmp_path):
    monkeypatch.setattr(quality, "FeatureJudge", ColourJudge)
    monkeypatch.setattr(quality, "PromptJudge", ColourJudge)
    monkeypatch.setattr(quality, "_PART", 7)
    return lambda folder, *options: run("evaluate", folder, "--sheet", tmp_path / "sheet.png", *options)


def test_samples_stand_beside_real_images_at_each_guidance(project, evaluate, tmp_path):
    source = shapes.write_source(tmp_path / "source")
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    source.write_text("\n".join(json.dumps(x | {"caption": x["caption"][0].split()[0] + " square"}) for x in rows))
    data = shapes.build_dataset(source, tmp_path / "data", "--eval-fraction", 0, "--tokenizer", project.dalle)
    options = ["--set", f"dataset.eval_path={data}", "--guidance", 0, 3, "--feature-judge", "mine"]
    result = evaluate(project.dalle, *options, "--json")
    report = json.loads(result.out)["quality"]
    real, unprompted, guided = report["rows"]
    trained_on = report["training_images_searched"]
    assert report["samples"] == trained_on < 48 and not report["trusted"] and "too few to trust" in result.err
    assert (report["feature_judge"], report["chance_match"]) == ("mine", pytest.approx(1 / 3))
    assert real["prompt_match"] == guided["prompt_match"] == 1 and unprompted["prompt_match"] < 0.7
    assert real["nearest_training"] == 0 < guided["nearest_training"] < 40  # this eval set repeats the training set
    table = evaluate(project.dalle, *options).out.splitlines()[-4:]
    assert table[0].split() == list(real) and table[3].split()[:2] == ["samples", "3.0000"]


def test_on_the_training_split_real_images_are_compared_with_others_than_themselves(project, evaluate):
    report = json.loads(evaluate(project.dalle, "--quality", "--split", "train", "--json").out)["quality"]
    real, _ = report["rows"]
    assert report["samples"] == report["training_images_searched"] // 2
    assert real["frechet_distance"] > 1e-4 and real["nearest_training_5_percent"] > 10


def test_a_vaes_reconstructions_are_judged(project, evaluate):
    rows = json.loads(evaluate(project.vae, "--samples", 5, "--json").out)["quality"]["rows"]
    assert [row["pictures"] for row in rows] == ["real", "reconstructions"] and 0 < rows[1]["frechet_distance"] < 0.05
    assert "no --guidance" in refusal("evaluate", project.vae, "--guidance", 2)
    assert "samples is 1" in refusal("evaluate", project.vae, "--samples", 1)


def test_without_the_extra_the_message_has_the_install_line(project, monkeypatch, tmp_path):
    monkeypatch.setattr(judges, "find_spec", lambda name: None)
    assert "-m pip install torch" in refusal("evaluate", project.dalle, "--quality")
    assert "-m pip install torch" in refusal(
        "sample", project.dalle, "--prompt", "a", "--rerank", "x", "--out", tmp_path
    )


def test_the_frechet_distance_of_shifted_and_stretched_features():
    x = np.random.default_rng(0).normal(size=[20, 50])
    x -= x.mean(0)
    assert distances.frechet(x, 3 * x + 2) == pytest.approx(4 * 50 + 4 * np.trace(np.cov(x.T)))


def test_prompt_match_is_the_mean_over_every_choice_of_other_prompts(monkeypatch):
    monkeypatch.setattr(distances, "DISTRACTORS", 2)
    monkeypatch.setattr(distances, "_BLOCK", 4)
    rng = np.random.default_rng(0)
    images, prompts, own = rng.normal(size=[9, 3]), rng.normal(size=[6, 3]), rng.integers(6, size=9)
    wins = [
        row[mine] > row[list(others)].max()
        for row, mine in zip(images @ prompts.T, own, strict=True)
        for others in itertools.combinations(set(range(6)) - {mine}, 2)
    ]
    assert distances.prompt_match(images, prompts, own) == pytest.approx(np.mean(wins))
    assert distances.prompt_match(images, np.ones([6, 3]), own) == 0  # a tie is no match


def test_a_sheet_has_the_real_image_on_the_left_of_each_sample(project, tmp_path):
    def sheet(*options):
        said = run("evaluate", project.dalle, "--split", "train", "--sheet", tmp_path / "sheet.png", *options).err
        return np.asarray(Image.open(tmp_path / "sheet.png")), said

    pictures = sheet()[0][8:136:8].astype(int)
    sources = [np.asarray(Image.open(file)) for file in project.source.parent.glob("*.png")]
    for left in range(8, 8 + 8 * 136, 2 * 136):
        real, drawn = (pictures[:, start : start + 128 : 8] for start in (left, left + 136))
        assert any((real == source).all() for source in sources)
        assert (real != drawn).any() and real[8, 8].argmax() == drawn[8, 8].argmax()

    data = shutil.copytree(project.dataset, tmp_path / "data")
    shard = min(data.glob("train*.tfrecords"))
    shard.write_bytes(shard.read_bytes()[:40] + b"\0\1\2" + shard.read_bytes()[43:])
    assert f"lacks the real images. {shard}" in sheet("--set", f"dataset.train_path={data}")[1]
