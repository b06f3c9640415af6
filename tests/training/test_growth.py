"""Fine-tuning a model that is larger than its source."""

import json

import numpy as np
import pytest
import shapes
from shapes import refusal, run

import mesh_dalle
from mesh_dalle.datasets.tokenizer import Tokenizer


@pytest.fixture
def first_losses(project, tmp_path):
    def first_losses(name, **keys):
        still = {"train_steps": 1, "lr": 1e-9, "train_batch_size": 32, "caption_dropout": 0, "token_cache": tmp_path}
        run(*project.command("dalle", tmp_path / name, **{"init_from": project.dalle} | still | keys))
        return np.array([shapes.logged(tmp_path / name, key)[0] for key in ("image_loss", "text_loss")])

    return first_losses


def test_a_longer_text_and_more_words_start_near_the_sources_loss(project, tmp_path, first_losses):
    source = shapes.write_source(tmp_path / "source")
    source.write_text(source.read_text().replace("a red circle", "a red zeppelin"))
    options = ["--tokenizer", project.dalle, "--add-words", "--eval-fraction", 0.15]
    data = shapes.build_dataset(source, tmp_path / "data", *options)
    old, new = (Tokenizer.load(str(folder)) for folder in (project.dalle, data))
    assert len(new.encode("zeppelin")) == 1 < len(old.encode("zeppelin")) and new.extends(old) and not old.extends(new)
    old_captions = shapes.build_dataset(project.source, tmp_path / "old", "--tokenizer", data, "--eval-fraction", 0.15)

    same, fresh = first_losses("same"), first_losses("fresh", init_from=None)
    grown = first_losses("grown", text_seq_len=8, dataset={"train_path": old_captions})
    assert (grown - same < 0.1 * (fresh - same)).all(), (same, grown, fresh)
    first_losses("tuned", text_seq_len=8, dataset={"train_path": data})
    assert mesh_dalle.load(tmp_path / "tuned").generate("blue square", temperature=0)[0, 8, 8].argmax() == 2
    assert "text_seq_len: 4 there, 3 here" in refusal(
        *project.command("dalle", tmp_path / "x", init_from=project.dalle, text_seq_len=3)
    )


def test_a_larger_grid_uses_the_same_vae_and_starts_near_the_sources_loss(project, tmp_path, first_losses):
    larger = {"dataset": {"train_path": project.dataset, "image_size": 24}}
    # A source that has learnt its few images by heart would be sure, and wrong, about their larger versions.
    run(*project.command("dalle", source := tmp_path / "source", train_steps=30))
    same, grown = first_losses("same", init_from=source), first_losses("grown", init_from=source, **larger)
    fresh = np.log(shapes.VAE["num_tokens"])
    assert grown[0] - same[0] < 0.33 * (fresh - same[0]), (same, grown)
    run("export", tmp_path / "grown", "--out", tmp_path / "export")
    assert mesh_dalle.load(tmp_path / "export").generate("red square").shape == (1, 24, 24, 3)
    assert json.loads(run("evaluate", tmp_path / "grown", "--json").out)["image_loss"] > 0
    assert "Resuming" in run("train-dalle", "--model", tmp_path / "grown.json", "--set", "train_steps=2").err


@pytest.mark.usefixtures("fake_engine")
def test_a_dataset_that_is_shrunk_is_mentioned(project, tmp_path):
    said = run(*project.command("vae", tmp_path / "run", dataset={"train_path": project.dataset, "image_size": 8})).err
    assert "are 16x16, and are shrunk to the VAE's 8x8" in said
