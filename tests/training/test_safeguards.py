"""Mismatches are refused, and nothing is deleted by accident."""

import io
import json
import shutil

import harness
import numpy as np
import pytest
import shapes
from shapes import refusal, run

import mesh_dalle
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.compat import tf
from mesh_dalle.steps import optimizer
from mesh_dalle.training.reporting import Reporter


@pytest.fixture
def resumable(project, tmp_path):
    """A copy of the trained transformer's run, and the command that takes it two steps further."""
    folder = shutil.copytree(project.dalle, tmp_path / "run")
    return lambda **keys: project.command("dalle", folder, **{"train_steps": 402, "ema_decay": 0.9} | keys)


@pytest.fixture(scope="module")
def other_vae(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other") / "vae"
    run(*project.command("vae", folder, seed=1))
    return folder


@pytest.fixture(scope="module")
def other_dataset(project, tmp_path_factory):
    """Its tokenizer has as many ids as the project's, and two of them have changed places."""
    folder = tmp_path_factory.mktemp("other")
    definition = json.loads((project.dataset / "tokenizer.json").read_text())
    ids = definition["model"]["vocab"]
    ids["Ġred"], ids["Ġblue"] = ids["Ġblue"], ids["Ġred"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return shapes.build_dataset(project.source, folder / "dataset", "--tokenizer", folder / "tokenizer.json")


def test_another_architecture_is_refused_with_the_keys_that_differ(resumable, tmp_path):
    before = shapes.files(tmp_path / "run")
    message = refusal(*resumable(n_heads=4, attention="row"))
    assert "n_heads: 2 there, 4 here" in message and "attention" in message and "n_embd" not in message
    assert "optimizer" in refusal(*resumable(optimizer="adafactor"))
    assert "ema_decay" in refusal(*resumable(ema_decay=0))
    assert shapes.files(tmp_path / "run") == before


def test_a_swapped_vae_is_refused_though_its_shapes_match(resumable, project, other_vae, tmp_path):
    assert "is not the VAE" in refusal(*resumable(vae_model=other_vae))
    assert "is not the VAE" in refusal(*resumable(vae_checkpoint_path=project.vae / "model.ckpt-600"))
    shutil.rmtree(tmp_path / "run" / "vae")
    run("export", other_vae, "--out", tmp_path / "run" / "vae")
    assert "is not the VAE" in refusal("sample", tmp_path / "run", "--prompt", "red", "--out", tmp_path / "samples")


def test_a_swapped_tokenizer_is_refused_though_its_size_matches(resumable, project, other_dataset, tmp_path):
    assert "tokenizer is not the one" in refusal(*resumable(dataset={"train_path": other_dataset}))
    assert "not written with" in refusal(
        *resumable(dataset={"train_path": project.dataset, "eval_path": other_dataset / "train*"})
    )
    assert "not written with" in refusal(*project.command("dalle", tmp_path / "new", tokenizer=other_dataset))
    shutil.copy(other_dataset / "tokenizer.json", tmp_path / "run")
    assert "not the one it was trained with" in refusal(
        "sample", tmp_path / "run", "--prompt", "a", "--out", tmp_path / "s"
    )


def test_each_vae_gets_its_own_token_cache_and_a_swapped_one_is_refused(project, other_vae, tmp_path):
    command = project.command("dalle", tmp_path / "run", vae_model=other_vae, token_cache=tmp_path / "cache")
    run("encode", *command[1:])
    (theirs,), (ours,) = (folder.glob("tokens-train-*") for folder in (tmp_path / "cache", project.dataset))
    assert theirs.name != ours.name
    shutil.copytree(ours, theirs, dirs_exist_ok=True)
    assert "tokens of another VAE" in refusal(*command)


@pytest.mark.usefixtures("fake_engine")
def test_a_run_keeps_its_vae_when_the_vaes_own_run_goes_on_or_goes(project, tmp_path):
    vae, dalle = shutil.copytree(project.vae, tmp_path / "vae"), tmp_path / "dalle"
    run(*project.command("dalle", dalle, vae_model=vae))
    before = mesh_dalle.load(dalle).generate("red square")
    run(*project.command("vae", vae, train_steps=1220, ema_decay=0.9))
    np.testing.assert_array_equal(mesh_dalle.load(dalle).generate("red square"), before)
    said = run(*project.command("dalle", dalle, vae_model=vae, train_steps=5)).err
    assert "keeps to its own copy" in said and "Encoding" not in said
    shutil.rmtree(vae)
    assert "own copy" in run(*project.command("dalle", dalle, vae_model=vae, train_steps=6)).err
    assert StoredModel.open(str(dalle)).vae.fingerprint == StoredModel.open(str(project.vae)).fingerprint


def test_a_later_format_is_refused(resumable, tmp_path):
    info = tmp_path / "run" / "run.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format_version": 4}))
    assert "Upgrade mesh-dalle" in refusal(*resumable())


@pytest.mark.usefixtures("fake_engine")
def test_a_second_trainer_on_a_live_run_is_refused(project, tmp_path, monkeypatch):
    command, messages = project.command("vae", tmp_path / "run"), []
    with monkeypatch.context() as patch:
        patch.setattr(Reporter, "_write_line", lambda *_: messages.append(refusal(*command, "--new", "--yes")))
        run(*command)
    assert len(messages) == 2 and all("Another trainer is running" in message for message in messages)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.usefixtures("fake_engine")
def test_new_asks_first_and_needs_yes_without_a_terminal(project, tmp_path, monkeypatch):
    folder = shutil.copytree(project.vae, tmp_path / "run")
    before, command = shapes.files(folder), [*project.command("vae", folder), "--new"]
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert "--yes" in refusal(*command)
    monkeypatch.setattr("sys.stdin", Terminal("\n"))
    assert "left as it was" in refusal(*command)
    assert "nothing is at" in refusal(*command, "--yes", "--set", f"dataset.train_path={tmp_path}/typo")
    assert shapes.files(folder) == before
    monkeypatch.setattr("sys.stdin", Terminal("y\n"))
    run(*command)
    assert shapes.logged(folder) == [2, 4] and not list(folder.glob("*-1200.*"))


def test_new_deletes_only_a_run(project, tmp_path):
    def attempt_new(folder, **keys):
        before = shapes.files(folder)
        message = refusal(*project.command("vae", folder, **keys), "--new", "--yes")
        assert shapes.files(folder) == before
        return message

    assert "not a mesh-dalle run" in attempt_new(shutil.copytree(project.source.parent, tmp_path / "photos"))
    run("export", project.vae, "--out", tmp_path / "export")
    assert "is an export" in attempt_new(tmp_path / "export")
    folder = shutil.copytree(project.vae, tmp_path / "run")
    assert "which this run needs" in attempt_new(folder, init_from=folder)
    shutil.copytree(project.vae, folder / "vae")
    assert "Move it out first" in attempt_new(folder)


@pytest.mark.usefixtures("fake_engine")
def test_new_leaves_the_users_files_in_place(project, tmp_path):
    folder = shutil.copytree(project.dalle, tmp_path / "run")
    shutil.copytree(project.source.parent, folder / "photos")
    for name in ("notes.md", "vae/notes.md", "model.ckpt-400.txt", "metrics.jsonl.bak"):
        (folder / name).write_text("mine")
    command = project.command("dalle", folder / "mine", model_path=folder)
    theirs = {
        name: x for name, x in shapes.files(folder).items() if x == b"mine" or name.startswith(("photos", "mine"))
    }
    run(*command, "--new", "--yes")
    assert len(theirs) > 50 and theirs.items() <= shapes.files(folder).items()
    assert shapes.logged(folder) == [2, 4] and not list(folder.glob("model.ckpt-400.[id]*"))
    assert len(list(folder.glob("events.*"))) == 1 and not (folder / "evaluations.jsonl").exists()
    run("train-dalle", "--model", folder / "config.json", "--set", "n_heads=4", "--new", "--yes")


def test_new_deletes_nothing_until_a_step_has_worked(project, tmp_path, monkeypatch, engine):
    def out_of_memory(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    folder = shutil.copytree(project.dalle, tmp_path / "run")
    before, command = shapes.files(folder), [*project.command("dalle", folder), "--new", "--yes", "--engine", engine]
    (tmp_path / "file").touch()
    assert "Set token_cache" in refusal(*command, "--set", f"token_cache={tmp_path / 'file'}")
    monkeypatch.setattr(optimizer, "apply_gradients", out_of_memory)
    result = shapes.attempt(*command)
    assert result.status == 1 and "OOM" in result.err and shapes.files(folder) == before


@pytest.mark.parametrize("kind", ["vae", "dalle"])
def test_init_from_starts_at_step_0_with_the_weights_and_a_fresh_optimizer(project, tmp_path, kind, engine):
    source = getattr(project, kind)
    before = shapes.files(source)
    run(*project.command(kind, tmp_path / "run", init_from=source, train_steps=1, lr=1e-6), "--engine", engine)
    found, weights = (
        shapes.variables(tmp_path / "run"),
        dict(StoredModel.open(str(source)).checkpoint.weights()),
    )
    assert found["global_step"] == 1 and shapes.files(source) == before
    harness.assert_same_variables({name: found[name] for name in weights}, weights, 2e-6)
    for name in weights:  # after exactly one update, both of Adam's moments come from the same gradient
        np.testing.assert_allclose(
            found[f"{name}/optimizer/v"] / 0.04, (found[f"{name}/optimizer/m"] / 0.1) ** 2, 1e-3, 1e-20
        )


def test_init_from_refuses_weights_that_would_mean_something_else(project, other_vae, other_dataset, tmp_path):
    def fine_tune(**keys):
        return refusal(*project.command("dalle", tmp_path / "run", **{"init_from": project.dalle} | keys))

    assert "n_layers" in fine_tune(n_layers=2)
    assert "model_type" in fine_tune(init_from=project.vae)
    assert f"Set vae_model to {project.dalle / 'vae'}" in fine_tune(vae_model=other_vae)
    assert f"--tokenizer {project.dalle}" in fine_tune(dataset={"train_path": other_dataset})
