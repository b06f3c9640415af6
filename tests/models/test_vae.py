import math

import harness
import numpy as np
import pytest
import reference_models as reference

from mesh_dalle.config.vocabularies import fsq_levels
from mesh_dalle.errors import UserError
from mesh_dalle.models import quantizers, vae
from mesh_dalle.models.ops import noise
from mesh_dalle.runtime.compat import mtf, tf

NETWORKS = {
    "residual": {"convblocks": [[2, 8, 1], [3, 12]], "usage_weight": 0.1},
    "grey, strides of 2 and 3": {
        "convblocks": [[1, 4], [2, 8, 3]],
        "stack_factor": 1,
        "n_channels": 1,
        "dataset": {"train_path": "unused", "image_size": "12x6"},
        "kl_weight": 2,
    },
    "the paper's": {
        "block_type": "bottleneck",
        "dataset": {"train_path": "unused", "image_size": "8x12"},
        "convblocks": [[2, 16, 1], [2, 32]],
        "reconstruction_loss": "logit_laplace",
        "kl_weight": 6.6,
        "usage_weight": 0,
        "recompute_grad": True,
    },
    "absolute error": {"reconstruction_loss": "l1"},
    "transparent": {"n_channels": 4, "reconstruction_loss": "l1"},
    "on two devices": {"mesh_shape": "data:2", "usage_weight": 0.1},
}


def inputs_of(config):
    scalars = {"temperature": np.float32(0.7), "kl_weight": np.float32(config.kl_weight)}
    return (
        harness.random_batch(config)
        | scalars
        | {"weight": np.ones(4, np.float32), "noise": np.arange(4, dtype=np.int32)}
    )


@pytest.mark.parametrize("keys", NETWORKS.values(), ids=NETWORKS)
def test_outputs_match_numpy_and_gradients_match_finite_differences(keys):
    config = harness.vae_config(**keys)
    inputs = inputs_of(config)

    def build(mesh, batch):
        model = vae.Vae(mesh, config, training=True)
        found = harness.with_gradients(mesh, model.loss(model.prepare(batch))[0])
        logits, tokens = model.latents(batch["image"]), model.encode(batch["image"])
        keys = noise.Noise(batch["noise"]).rows("gumbel", logits.shape.dims[1:-1])
        return found | {"logits": logits, "tokens": tokens, "pixels": model.decode(tokens), "keys": keys}

    program = harness.mesh_program(config, inputs, build)
    weights, found = program.shake(), program(inputs)
    expected = reference.Vae(config, weights)
    np.testing.assert_allclose(found["logits"], expected.logits(inputs["image"]), atol=1e-3)
    np.testing.assert_array_equal(found["tokens"], found["logits"].argmax(-1))
    np.testing.assert_allclose(found["pixels"], expected.pixels(found["tokens"]), atol=0.51)

    gumbel = harness.evaluate_tf(lambda: noise.gumbel(tf.constant(found["keys"]), tf.range(config.num_tokens)))

    def loss(weights):
        return reference.Vae(config, weights).loss(inputs["image"], gumbel, 0.7)

    assert found["loss"] == pytest.approx(loss(weights), rel=1e-4)
    reference.assert_gradients_match_differences(loss, weights, found)


@pytest.mark.parametrize(("codes", "levels"), [(32, [8, 4]), (1024, [8, 8, 4, 4])])
def test_fsq_tokens_are_the_rounded_channels_and_the_gradient_passes_the_rounding(codes, levels):
    config = harness.vae_config(quantizer="fsq", num_tokens=codes, mesh_shape="data:2")
    inputs = inputs_of(config)

    def build(mesh, batch):
        model = vae.Vae(mesh, config, training=True)
        found, tokens = harness.with_gradients(mesh, model.loss(model.prepare(batch))[0]), model.encode(batch["image"])
        return found | {"tokens": tokens, "pixels": model.decode(tokens)}

    program = harness.mesh_program(config, inputs, build)
    weights, found = program.shake(), program(inputs)
    exact = reference.Vae(config, weights).unrounded_digits(inputs["image"], levels)
    digits = np.stack(np.unravel_index(found["tokens"], levels, order="F"), -1)
    np.testing.assert_array_equal(digits, exact.round())
    assert len(np.unique(found["tokens"])) > 4
    drawn = reference.Vae(config, weights).from_digits(digits, levels)
    np.testing.assert_allclose(found["pixels"], 255 * drawn.clip(0, 1), atol=0.51)

    def loss(weights):
        model = reference.Vae(config, weights)
        moved = digits + model.unrounded_digits(inputs["image"], levels) - exact
        return np.mean((model.from_digits(moved, levels) - inputs["image"] / 255) ** 2)

    assert found["loss"] == pytest.approx(loss(weights), rel=1e-4)
    reference.assert_gradients_match_differences(loss, weights, found)


def test_saturated_fsq_channels_give_the_first_and_the_last_token():
    inputs = {"latents": np.float32([-1e9, 1e9, -20, 20]).reshape(4, 1, 1, 1).repeat(3, 3)}
    fsq = quantizers.Fsq(None, [8, 4, 2], tf.float32)
    program = harness.mesh_program(harness.vae_config(), inputs, lambda _, batch: {"x": fsq.tokens(batch["latents"])})
    assert program(inputs)["x"].ravel().tolist() == [0, 63, 0, 63]


def test_straight_through_codes_are_one_hot_draws_with_the_soft_gradient():
    config, probabilities = harness.vae_config(), np.array([0.5, 0.3, 0.15, 0.05], np.float32)
    logits = np.broadcast_to(np.log(probabilities), [4, 32, 32, 4])
    inputs = inputs_of(config) | {
        "logits": logits,
        "dy": np.random.default_rng(0).normal(size=logits.shape).astype("f"),
    }

    def build(mesh, batch):
        found = {}
        for name, hard in (("hard", True), ("soft", False)):
            found[name] = quantizers.gumbel_softmax(
                batch["logits"], noise.Noise(batch["noise"]), batch["temperature"], hard=hard
            )
            (found[f"d_{name}"],) = mtf.gradients([found[name]], [batch["logits"]], [batch["dy"]])
        return found

    found = harness.mesh_program(config, inputs, build)(inputs)
    np.testing.assert_array_equal(found["hard"], np.eye(4)[found["soft"].argmax(-1)])
    np.testing.assert_allclose(found["hard"].mean((0, 1, 2)), probabilities, atol=0.02)
    np.testing.assert_array_equal(found["d_hard"], found["d_soft"])
    assert found["d_soft"].any()


def test_the_kl_term_is_zero_for_uniform_logits_and_ln_k_for_one_hot_ones():
    logits = np.array([[3.0] * 50, [1e4] + [0.0] * 49], np.float32)
    np.testing.assert_allclose(
        harness.evaluate_tf(lambda: quantizers.kl_from_uniform(tf.constant(logits))), [0, math.log(50)], atol=1e-6
    )


@pytest.mark.parametrize(("mean", "scale"), [(0, 0.5), (1.5, 0.1), (-2, 0.3)])
def test_the_logit_laplace_density_integrates_to_one(mean, scale):
    x = (np.arange(200_000) + 0.5) / 200_000
    nats = harness.evaluate_tf(
        lambda: vae.logit_laplace_nats(*(tf.constant(v, tf.float64) for v in (x, mean, math.log(scale))))
    )
    assert np.exp(-nats).mean() == pytest.approx(1, abs=1e-4)


def test_noise_is_uniform_and_unrelated_between_steps_rows_and_columns():
    def draws():
        return [
            noise.uniform(noise.derive(noise.derive(tf.constant(7), step), tf.range(512)), tf.range(512))
            for step in (0, 1)
        ]

    first, second = harness.evaluate_tf(draws)
    assert first.min() > 0 and first.max() < 1
    np.testing.assert_allclose(np.histogram(first, 16, (0, 1))[0] / first.size, 1 / 16, rtol=0.03)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    assert abs(np.corrcoef(first.T) - np.eye(512)).max() < 0.3  # no two columns move together


def test_fsq_keeps_the_levels_of_stored_tokens_and_has_sound_ones_near_every_size():
    assert [fsq_levels(2**bits) for bits in (5, 9, 10, 11)] == [[8, 4], [8, 8, 8], [8, 8, 4, 4], [8, 8, 8, 4]]
    assert fsq_levels(1000) == [8, 5, 5, 5] and fsq_levels(15360) == [8, 8, 8, 6, 5]
    for size in (2**bits for bits in range(7, 19)):
        assert any(min(fsq_levels(near), default=0) >= 5 for near in range(size, int(0.9 * size), -1))
    with pytest.raises(UserError, match="such as 1960 or 2016"):
        harness.vae_config(quantizer="fsq", num_tokens=2000)


def test_the_nearest_code_is_found_in_full_precision_where_products_round_their_inputs(monkeypatch):
    def rounding(*matrices, **keys):
        return matmul(*(tf.cast(tf.cast(x, tf.bfloat16), tf.float32) for x in matrices), **keys)

    matmul, (x, codes) = tf.matmul, np.random.default_rng(0).normal(size=[2, 50, 8]).astype(np.float32)
    monkeypatch.setattr(tf, "matmul", rounding)
    found = harness.evaluate_tf(lambda: quantizers.exact_products(tf.constant(x), tf.constant(codes)))
    np.testing.assert_allclose(found, x.astype(float) @ codes.T, rtol=0, atol=3e-6)


def test_absolute_error_lets_a_pixel_overshoot_only_where_clipping_makes_it_right():
    made, real = [-0.3, 0.3, 1.3, 0.7, -0.5, 1.5], [0, 0, 1, 1, 0.5, 0.5]
    found = harness.evaluate_tf(lambda: vae.absolute_error(tf.constant(made), tf.constant(real)))
    np.testing.assert_allclose(found, [0, 0.29, 0, 0.29, 0.99, 0.99], atol=1e-3)
