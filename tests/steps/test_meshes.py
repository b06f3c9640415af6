"""The layout, microbatches and recomputation change where the work is done, and nothing else."""

import functools

import harness
import numpy as np
import pytest

# A test's time is that of building the graph: layers times devices. Row attention is dense over the text.
one_layer = functools.partial(harness.dalle_config, n_layers=1)
MODELS = {
    "dalle": functools.partial(one_layer, attention="row", qk_norm=True, z_loss=1e-3, **harness.NOISY),
    "deeper dalle": functools.partial(harness.dalle_config, attention=["row", "dense"], qk_norm=True, **harness.NOISY),
    "vae": functools.partial(harness.vae_config, kl_weight=1, usage_weight=0.1),
    "fsq vae": functools.partial(harness.vae_config, quantizer="fsq", num_tokens=32),
    "sharp vae": functools.partial(harness.vae_config, convblocks=[[1, 8]], **harness.SHARP),
    "dalle with an encoder": functools.partial(one_layer, **harness.WITH_ENCODER),
    "dalle with muon": functools.partial(one_layer, optimizer="muon", weight_decay=0.1, **harness.ROTARY_AND_FACTORED),
    "vae with muon": functools.partial(harness.vae_config, optimizer="muon", quantizer="fsq", num_tokens=35),
    "dalle with adafactor": functools.partial(one_layer, optimizer="adafactor", n_embd=32, lr=0.01),
}
MICROBATCHES, RECOMPUTE = {"tokens_per_mb_per_replica": 1}, {"recompute_grad": True}
SPLIT_STATE, SPLIT_WEIGHTS = {"split_optimizer_state": True}, {"split_weights": True}
# Each mesh axis meets each setting both on and off. Only the transformer's own layers use the model axis.
CASES = [
    ("dalle", None, MICROBATCHES),
    ("dalle", "data:2", {}),
    ("dalle", "model:2", {}),
    ("vae", None, MICROBATCHES),
    ("vae", "data:2", RECOMPUTE),
    ("fsq vae", "data:2", MICROBATCHES | RECOMPUTE | SPLIT_STATE),
    ("sharp vae", "data:2", MICROBATCHES | RECOMPUTE),
    ("dalle with an encoder", "data:2", MICROBATCHES | RECOMPUTE),
    ("dalle with adafactor", "data:2,model:2", {}),
    ("dalle with muon", "data:2,model:2", SPLIT_STATE),
    ("vae with muon", "data:2", {}),
    ("dalle with muon", "data:2", SPLIT_WEIGHTS | RECOMPUTE),
    ("dalle", "data:2,model:2", MICROBATCHES | RECOMPUTE | SPLIT_STATE),
]
# The slow tier adds a second layer, and every kind of model on both axes.
MORE_CASES = [
    *(("deeper dalle", mesh, MICROBATCHES | RECOMPUTE) for mesh in (None, "data:2", "model:2")),
    *(("deeper dalle", "data:2,model:2", keys) for keys in ({}, MICROBATCHES, RECOMPUTE, SPLIT_STATE)),
    *((model, "data:2,model:2", MICROBATCHES | RECOMPUTE) for model in ("vae", "sharp vae", "dalle with an encoder")),
    ("vae", "model:2", {}),
    ("dalle with adafactor", "data:2,model:2", SPLIT_WEIGHTS),
    ("dalle with an encoder", "data:2", SPLIT_WEIGHTS | SPLIT_STATE | MICROBATCHES),
    ("sharp vae", "data:2", SPLIT_WEIGHTS | RECOMPUTE),
    ("dalle with muon", "data:4", SPLIT_STATE),
    ("dalle with muon", "data:2,model:2", MICROBATCHES | RECOMPUTE),
    ("dalle with muon", "a:2,b:2", {"layout": "embed_dim:a,heads:b,intermediate_expanded:b,vocab_dim:b"}),
]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in MORE_CASES]


@functools.cache
def on_one_device(model):
    return harness.train(MODELS[model](ema_decay=0.5), 5)


@pytest.mark.parametrize(("model", "mesh", "keys"), CASES, ids=str)
def test_five_noisy_steps_give_the_single_device_losses_and_weights(model, mesh, keys):
    losses, variables = harness.train(MODELS[model](ema_decay=0.5, mesh_shape=mesh, **keys), 5)
    np.testing.assert_allclose(losses, on_one_device(model)[0], rtol=0, atol=1e-4)
    harness.assert_same_variables(variables, on_one_device(model)[1], 1e-4)


@pytest.mark.parametrize("model", ["dalle", "vae"])
def test_noise_changes_with_the_step_and_the_seed(model):
    losses = []
    for seed in (0, 1):
        config = MODELS[model](seed=seed)
        program = harness.trainer(config)
        if seed == 0:
            weights = program.variables()
        for step in (100, 100, 101):  # past the end of every schedule
            program.load(weights)
            losses.append(program(harness.random_batch(config) | {"step": step})["loss"])
    assert losses[0] == losses[1] and len(set(losses)) == 4


@pytest.mark.parametrize("model", ["dalle", "vae"])
def test_bfloat16_activations_train_float32_weights_to_nearly_the_same_loss(model):
    losses, variables = harness.train(MODELS[model](ema_decay=0.5, bf_16=True), 5)
    assert losses != on_one_device(model)[0]
    np.testing.assert_allclose(losses, on_one_device(model)[0], rtol=0.03)
    assert {x.dtype.name for x in variables.values()} == {"float32"}


def test_stacking_variables_as_on_a_pod_changes_no_result(monkeypatch):
    expected_losses, expected = on_one_device("dalle with adafactor")
    place = harness.place
    monkeypatch.setattr(harness, "place", lambda *arguments: place(*arguments)._replace(stack_variables=True))
    losses, variables = harness.train(MODELS["dalle with adafactor"](ema_decay=0.5, mesh_shape="model:2"), 5)
    np.testing.assert_allclose(losses, expected_losses, rtol=0, atol=1e-4)
    harness.assert_same_variables(variables, expected, 1e-4)
