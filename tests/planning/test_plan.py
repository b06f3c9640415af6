import json
import os
import subprocess
from pathlib import Path

import harness
import numpy as np
import pytest
from shapes import refusal, run

from mesh_dalle import bundle
from mesh_dalle.accelerators import parse_accelerator
from mesh_dalle.config.loading import load_config, replace
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.planning import compiler, sizes
from mesh_dalle.planning.hlo import OfflineStep
from mesh_dalle.training.mesh import feeds_slices

MEMORY = {"recompute_grad": True, "tokens_per_mb_per_replica": 1}
ON_FOUR_REPLICAS = {
    "dalle": (
        harness.dalle_config(attention=["conv", "column"], qk_norm=True, ema_decay=0.5, **harness.NOISY),
        "data:2,model:2",
        {},
    ),
    "dalle in microbatches": (harness.dalle_config(weight_decay=0.1, **harness.NOISY), "data:2,model:2", MEMORY),
    "dalle with one head a device": (harness.dalle_config(n_heads=4, **harness.NOISY), "model:4", {}),
    "vae": (harness.vae_config(usage_weight=0.1, kl_weight=1), "data:4", {}),
}


@pytest.mark.parametrize(("config", "mesh", "keys"), ON_FOUR_REPLICAS.values(), ids=ON_FOUR_REPLICAS)
def test_the_tpu_program_on_four_cpu_replicas_gives_the_single_device_step(config, mesh, keys, tmp_path):
    single, batch = harness.trainer(config), harness.random_batch(config)
    for step in range(2):  # so that the optimizer's state is not all zeros
        single(harness.random_batch(config, 1 + step) | {"step": step})
    before, loss, after = single.variables(), single(batch | {"step": 2})["loss"], single.variables()

    config = replace(config, {"mesh_shape": mesh, **keys})
    plan = choose_mesh(config, 4)
    step = OfflineStep(config, plan)

    def on_each_replica(part, values):
        shape = part.variable.shape
        names = getattr(part.variable, "original_names", [part.variable.name])
        whole = np.reshape([values[name] for name in names], shape.to_integer_list)
        corners = [np.array(step.impl.slice_begin(shape, replica)) for replica in range(4)]
        return [whole[tuple(map(slice, corner, corner + step.impl.slice_shape(shape)))] for corner in corners]

    features = [np.split(x, 4) if feeds_slices(config, plan) else [x] * 4 for x in batch.values()]
    slices = [on_each_replica(part, before) for part in step.slices]
    np.savez(tmp_path / "in.npz", np.arange(4, dtype=np.int32), np.full(4, 2, np.int32), *features, *slices)
    (tmp_path / "step.hlo").write_bytes(step.program())
    files = [
        Path(__file__).with_name("cpu_replicas.py"),
        compiler.SCRIPT,
        *(tmp_path / x for x in ("step.hlo", "in.npz", "out.npz")),
    ]
    environment = os.environ | compiler.OFFLINE | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    subprocess.run([compiler.interpreter(), "-I", *files], env=environment, check=True)

    results = list(np.load(tmp_path / "out.npz").values())
    np.testing.assert_allclose(results[list(step.outputs).index("loss")], [loss] * 4, rtol=1e-5)
    for part, found in zip(step.slices, results[len(step.outputs) :], strict=True):
        np.testing.assert_allclose(
            found, on_each_replica(part, after), rtol=1e-3, atol=2e-6, err_msg=part.variable.name
        )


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
