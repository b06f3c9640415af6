"""hf://OWNER/NAME, with the real client against a fake Hub."""

import json
import shutil

import fake_hub
import numpy as np
import pytest
import shapes

import mesh_dalle
from mesh_dalle.runs.stored_model import StoredModel


@pytest.fixture
def repository(project, tmp_path):
    shapes.run("export", project.dalle, "--out", tmp_path / "repository")
    (tmp_path / "repository/sample.py").write_text("raise SystemExit('this ran')")
    return tmp_path / "repository"


def test_an_export_on_the_hub_draws_what_its_folder_does_and_its_code_is_not_fetched(repository, tmp_path, monkeypatch):
    expected = mesh_dalle.load(repository).generate("red square")
    with fake_hub.serving(repository, monkeypatch) as hub:
        shapes.run("sample", "hf://maker/public", "--prompt", "red square", "--out", tmp_path / "samples")
        assert StoredModel.open("hf://maker/public@main/vae").config.model_type == "vae"
        assert "tokenizer.json" in hub.fetched and "sample.py" not in hub.fetched
        hub.down = True
        assert StoredModel.open("hf://maker/public").step == 400, "from the cache"
    np.testing.assert_array_equal(shapes.pictures(tmp_path / "samples"), expected)


def test_a_strangers_config_names_no_place_for_the_users_data(repository, monkeypatch):
    keys = json.loads((repository / "config.json").read_text()) | {"token_cache": "/theirs", "trackers": ["wandb"]}
    keys["dataset"] |= {"eval_path": "/private", "mix": {"/private": 1}}
    (repository / "config.json").write_text(json.dumps(keys))
    with fake_hub.serving(repository, monkeypatch):
        config = StoredModel.open("hf://maker/public").config
    assert (config.token_cache, config.trackers, config.dataset.eval_path, config.dataset.mix) == (None, [], None, {})


def test_what_is_no_export_or_is_out_of_reach_is_named(project, tmp_path, monkeypatch):
    with fake_hub.serving(shutil.copytree(project.vae, tmp_path / "run"), monkeypatch):
        refusals = {"hf://maker/public": "not a mesh-dalle export", "hf://maker/private": "HF_TOKEN"}
        refusals |= dict.fromkeys(["hf://maker", "hf://maker/public/../x"], "hf://OWNER/NAME")
        for path, words in refusals.items():
            assert words in shapes.refusal("sample", path, "--prompt", "red", "--out", tmp_path / "samples")
