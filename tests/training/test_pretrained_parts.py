"""Pretrained parts through the commands: how they get into a run, stay frozen, and leave or travel with it."""

import json
import shutil

import harness
import numpy as np
import pretrained
import pytest
import shapes
from PIL import Image
from shapes import refusal, run

import mesh_dalle
from mesh_dalle.models.pretrained import resnet, t5
from mesh_dalle.runs.stored_model import StoredModel

EVALUATED = {"eval_steps": 1, "predict_steps": 1, "ema_decay": 0.9}


def test_a_text_encoder_stays_frozen_and_travels_without_its_files(project, tmp_path, engine):
    encoder, folder = pretrained.write_t5(tmp_path / "t5", project.dataset), tmp_path / "run"
    given = dict(t5.read_weights(str(encoder), t5.read_shape(str(encoder))))
    keys = {"text_encoder": encoder, "weight_decay": 0.1, **EVALUATED}
    run(*project.command("dalle", folder, **keys, train_steps=2), "--engine", engine)
    shutil.rmtree(encoder)
    run(*project.command("dalle", folder, **keys | {"eval_steps": 0, "predict_steps": 0}))
    run("export", folder, "--out", tmp_path / "export")
    run(
        *project.command(
            "dalle", tmp_path / "tuned", text_encoder=encoder, init_from=tmp_path / "export", text_seq_len=6
        )
    )
    for place in ("run", "export", "tuned"):
        held = {name: x for name, x in shapes.variables(tmp_path / place).items() if name.startswith("text_encoder")}
        harness.assert_same_variables(held, given)
    pictures = mesh_dalle.load(tmp_path / "export", engine=engine).generate(["red square", "blue"], guidance=2)
    assert pictures.shape == (2, 16, 16, 3) and not (folder / "words.txt").exists()


def test_a_text_encoder_that_does_not_fit_is_refused_with_advice_that_works(project, tmp_path):
    other = shapes.build_dataset(project.source, tmp_path / "other", "--vocab-size", 260)
    encoder = pretrained.write_t5(tmp_path / "t5", other)
    command = project.command("dalle", tmp_path / "run", text_encoder=encoder)
    assert f"--tokenizer {encoder}." in refusal(*command)
    data = shapes.build_dataset(project.source, tmp_path / "data", "--tokenizer", encoder)
    weights = encoder / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-9])
    assert "is damaged" in refusal(*command, "--set", f"dataset.train_path={data}")
    weights.rename(encoder / "pytorch_model.bin")
    assert "no model.safetensors" in refusal(*command, "--set", f"dataset.train_path={data}")
    weights.write_bytes(whole)
    run(*command, "--set", f"dataset.train_path={data}")
    (encoder / "config.json").write_text('{"model_type": "bert"}')
    assert "only T5" in refusal(*project.command("dalle", tmp_path / "second", text_encoder=encoder))


def test_a_sharp_vae_starts_from_a_plain_one_and_exports_only_itself(project, tmp_path):
    network, folder = pretrained.write_resnet(tmp_path / "resnet"), tmp_path / "run"
    keys = harness.SHARP | EVALUATED | {"perceptual_model": network, "init_from": project.vae, "lr": 1e-5}
    run(*project.command("vae", folder, **keys))
    held, plain = shapes.variables(folder), dict(StoredModel.open(str(project.vae)).checkpoint.weights())
    harness.assert_same_variables(
        {n: x for n, x in held.items() if "perceptual" in n}, dict(resnet.read_weights(str(network)))
    )
    harness.assert_same_variables({name: held[name] for name in plain}, plain, 1e-3)
    assert min(shapes.logged(folder, "perceptual_loss") + shapes.logged(folder, "discriminator_loss")) > 0
    run("export", folder, "--out", tmp_path / "export")
    assert shapes.variables(tmp_path / "export").keys() == {*plain, "global_step"}
    assert "discriminator_weight above 0" in refusal(
        *project.command("vae", folder, **keys | {"discriminator_weight": 0})
    )


def test_an_imported_vae_serves_the_transformer_evaluate_and_export(project, tmp_path, engine, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where the sheet of an export goes
    pretrained.write_vqgan(tmp_path / "pipeline" / "vqvae")
    (tmp_path / "pipeline" / "model_index.json").write_text("{}")
    vae = tmp_path / "vae"
    assert "4x4 grid of 32 codes" in run("import-vae", tmp_path / "pipeline", "--out", vae, "--image-size", 16).err
    images = np.stack([Image.open(project.source.parent / f"{number}.png") for number in range(0, 48, 8)])
    one, split = mesh_dalle.load(vae), mesh_dalle.load(vae, engine=engine, mesh_shape="data:2")
    tokens = one.encode(images)
    assert len(np.unique(tokens)) > 1 and (split.encode(images) == tokens).all()
    np.testing.assert_allclose(split.decode(tokens), one.decode(tokens).astype(int), atol=1)
    if engine == "estimator":
        assert "--set dataset.eval_path" in refusal("evaluate", vae)
        assert json.loads(run("evaluate", vae, "--set", f"dataset.eval_path={project.dataset}", "--json").out)[
            "psnr_db"
        ]
        run(*project.command("dalle", tmp_path / "run", vae_model=vae, token_cache=tmp_path))
        run("export", tmp_path / "run", "--out", tmp_path / "export")
        assert (mesh_dalle.load(tmp_path / "export").encode(images) == tokens).all()
        assert "cannot be trained" in refusal("train-vae", "--model", vae / "config.json")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"_class_name": "AutoencoderKL"}, "only VQModel"),
        ({"act_fn": "relu"}, "act_fn is relu"),
        ({"down_block_types": ["DownBlock2D"] * 3}, "encoder.down_blocks.0 is DownBlock2D"),
        ({"mid_block_add_attention": False}, "describes only"),
        ({"layers_per_block": 2}, "lacks the weight"),
        ({"num_vq_embeddings": 31}, "where this architecture has"),
    ],
)
def test_an_architecture_that_is_not_implemented_is_refused(tmp_path, changes, said):
    command = ["import-vae", pretrained.write_vqgan(tmp_path / "model", **changes), "--out", tmp_path / "out"]
    assert said in refusal(*command, "--image-size", 16)
    pretrained.write_vqgan(tmp_path / "model")
    assert "multiple of 4" in refusal(*command, "--image-size", 18)
