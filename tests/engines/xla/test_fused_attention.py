"""Splash attention runs in Pallas's interpreter, and both kernels are lowered for their own devices."""

import re
from functools import partial
from unittest import mock

import harness
import jax
import numpy as np
import pytest

from mesh_dalle.config.loading import load_config, replace
from mesh_dalle.engines.choice import open_engine
from mesh_dalle.engines.xla import fused_attention, step_programs
from mesh_dalle.engines.xla.variables import DeviceVariables
from mesh_dalle.runtime.processes import ALONE

# 136 positions, which are padded to two blocks.
KEYS = {"n_embd": 128, "text_seq_len": 72, "image_grid": 8, "n_layers": 1}
INTERPRETED = partial(fused_attention.splash, interpret=True)


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    monkeypatch.setattr(fused_attention, "SHORTEST", 100)
    monkeypatch.setattr(fused_attention, "_BLOCKS", (128,))


def one_step(config):
    """The loss, and Adam's first moments, which are then in proportion to the gradients."""
    job, batch = harness.job_of(config), harness.random_batch(config) | {"step": np.int32(0)}
    state = DeviceVariables(open_engine("xla").mesh(job.plan))
    program = step_programs.compiled_training(state.mesh, job, batch, ALONE)
    state.put(program.variables, (each.first_value() for each in program.variables))
    outputs, after = jax.device_get(program(batch, state.arrays))
    return {"loss": outputs["loss"]} | {name: x for name, x in after.items() if name.endswith("/m")}


LOOPED = {"n_layers": 8, "attention": ["dense", "row"], "mesh_shape": "data:2,model:2", "split_weights": True}


@pytest.mark.slow_unless("plain")
@pytest.mark.parametrize("keys", [{}, LOOPED | {"recompute_grad": True}], ids=["plain", "looped"])
def test_splash_attention_gives_plain_attentions_loss_and_gradients(keys, monkeypatch, capsys):
    expected = one_step(config := harness.dalle_config(**KEYS | keys))
    monkeypatch.setitem(fused_attention.KERNELS, "cpu", INTERPRETED)
    found = one_step(config)
    assert capsys.readouterr().err == "Attention is fused.\n"
    assert any((found[name] != x).any() for name, x in expected.items())
    for name, x in expected.items():
        np.testing.assert_allclose(found[name], x, rtol=0, atol=1e-4 * np.abs(x).max(), err_msg=name)


def not_causal(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(2, 3) / 8) @ v


def with_a_wrong_gradient(q, k, v):
    return INTERPRETED(q, jax.lax.stop_gradient(k), v)


def only_for_two_examples(q, k, v):
    assert len(q) == 2, "It does not compile."
    return INTERPRETED(q, k, v)


@pytest.mark.slow_unless("not_causal-differ")
@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (not_causal, "differ"),
        (with_a_wrong_gradient, "differ from plain attention's by 100%"),
        (only_for_two_examples, "It does not compile"),
        (fused_attention.splash, "interpret"),
    ],
)
def test_a_kernel_that_differs_or_fails_gives_way_with_a_notice(kernel, words, monkeypatch, capsys):
    monkeypatch.setitem(fused_attention.KERNELS, "cpu", kernel)
    assert np.isfinite(one_step(harness.dalle_config(**KEYS))["loss"])
    assert re.fullmatch(f"warning: fused attention does not work here.*{words}.*\n", capsys.readouterr().err)


def test_it_is_used_only_where_it_computes_the_same():
    config, kernel_for = harness.dalle_config(**KEYS, bf_16=True), fused_attention.kernel_for
    assert kernel_for("tpu", config) and kernel_for("gpu", config) and not kernel_for("cpu", config)
    assert not kernel_for("gpu", replace(config, {"bf_16": False})) and not kernel_for("tpu", harness.vae_config())
    for keys in ({"attention_dropout": 0.1}, {"attention": "row"}, {"fused_attention": False}, {"image_grid": 2}):
        assert not kernel_for("tpu", replace(config, keys))


def lowered(config, kernel, platform):
    open_engine("xla")
    job = harness.job_of(config)
    mesh = jax.sharding.AbstractMesh(tuple(job.plan.axes.values()), tuple(job.plan.axes))
    program = step_programs.training(mesh, job, harness.random_batch(config) | {"step": np.int32(0)}, kernel)
    return program.function.trace(*program.arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.slow
def test_dalle_cocos_programs_hold_the_kernels_once_and_no_scores(monkeypatch):
    monkeypatch.undo()
    config = load_config("dalle_coco", ["text_vocab_size=1000", "image_vocab_size=2048", "image_grid=32", "n_layers=2"])
    scores = re.compile(r"tensor<4x8x(256|1280)x(256|512|768|1024|1280)x")
    assert scores.search(lowered(config, None, "tpu"))
    for_tpu = lowered(config, fused_attention.kernel_for("tpu", config), "tpu")
    assert not scores.search(for_tpu) and for_tpu.count("@tpu_custom_call") == 3 and "@spliced" not in for_tpu
    # Without the CUDA plugin, JAX would refuse to trace it.
    with mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", return_value=91002):
        for_gpu = lowered(config, fused_attention.kernel_for("gpu", config), "cuda")
    assert not scores.search(for_gpu) and for_gpu.count("custom_call @__cudnn$fmha") == 2
