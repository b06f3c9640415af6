import json

import pytest
from shapes import refusal, run

from mesh_dalle import bundle
from mesh_dalle.accelerators import parse_accelerator
from mesh_dalle.config.loading import load_config
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.planning import sizes


def plan_of(model, accelerator, *settings):
    words = [word for setting in settings for word in ("--set", setting)]
    return json.loads(run("plan", "--model", model, "--accelerator", accelerator, "--json", *words).out)


SMALL = ["n_layers=1", "text_vocab_size=1024", "train_batch_size=256", "mesh_shape=data:4,model:2"]


def test_plan_counts_parameters_and_every_microbatch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole, parts = (plan_of("dalle_demo", "v3-8", *SMALL, f"tokens_per_mb_per_replica={n}") for n in ("null", 1216))
    assert whole["fits"] and (whole["devices"], parts["microbatches"]) == (8, 4)
    split = 12 * 128**2 + 2 * 128 * (1024 + 512)
    assert whole["parameters_by_split"] == {
        "split over model": split,
        "whole on every device": whole["parameters"] - split,
    }
    assert whole["parameters_per_device"] == whole["parameters"] - split // 2
    for report in (whole, parts):
        assert 1 < report["compiled_flops"] / report["model_flops"] < 1.3
        assert report["min_step_seconds"] == pytest.approx(report["bytes_moved"] / 450e9)
    assert whole["state_bytes"] < parts["memory_bytes"] < whole["memory_bytes"]


@pytest.mark.parametrize("accelerator", ["v2-8", "v4-8", "v5e-1", "v5p-8", "v6e-4"])
def test_plan_compiles_for_each_generation(accelerator):
    report = plan_of("vae_demo", accelerator, "convblocks=[[1,8,1]]", "num_tokens=16")
    assert (
        report["fits"] and report["compiled_flops"] > 0 and report["devices"] == parse_accelerator(accelerator).devices
    )


def test_a_model_that_does_not_fit_is_told_what_would_help():
    weights = plan_of("dalle_demo", "v2-8", "n_layers=1", "n_embd=8192", "mesh_shape=data:8")
    assert not weights["fits"] and "model:2" in weights["advice"][0] and "adafactor" in weights["advice"][1]
    settings = ["--set", "train_batch_size=524288", "--set", "convblocks=[[1,8,1]]"]
    text = run("plan", "--model", "vae_demo", "--accelerator", "v2-8", *settings).out
    assert "does NOT fit" in text and "tokens_per_mb_per_replica" in text


def test_mistakes_are_refused_before_anything_is_compiled():
    assert "Unknown accelerator" in refusal("plan", "--model", "vae_demo", "--accelerator", "a100")
    assert "There is no v3-24" in refusal("plan", "--model", "vae_demo", "--accelerator", "v3-24")
    assert "takes 32 devices" in refusal("plan", "--model", "dalle_coco", "--accelerator", "v3-8")
    assert "train_batch_size is 32" in refusal("plan", "--model", "vae_demo", "--accelerator", "v3-64")


@pytest.mark.parametrize("file", sorted(bundle.CONFIGS.glob("*.json")), ids=lambda file: file.stem)
def test_every_shipped_config_can_be_sized_from_itself(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, _ = sizes.completed(load_config(file.stem))
    assert config.image_grid > 0 and config.description and not choose_mesh(config, None).warnings
