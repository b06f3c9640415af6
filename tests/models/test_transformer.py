import harness
import numpy as np
import pytest
import reference_models as reference

from mesh_dalle.compat import mtf
from mesh_dalle.models import cache, sampling
from mesh_dalle.models.transformer import Transformer

KINDS = ["dense", "row", "column", "conv"]


def logits_program(config):
    def logits(mesh, batch):
        return dict(
            zip(
                ["text", "image"],
                Transformer(mesh, config, training=False)(batch["text"], batch["tokens"]),
                strict=True,
            )
        )

    program = harness.mesh_program(config, harness.random_batch(config), logits)

    def run(batch):
        found, size = program(batch), config.train_batch_size
        sizes = {"text": config.text_vocab_size, "image": config.image_vocab_size}
        return [found[kind][:, :tokens].reshape(size, -1, tokens) for kind, tokens in sizes.items()]

    return run, program.shake()


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_numpy_and_depend_on_no_later_token(kind):
    config = harness.dalle_config(attention=kind, qk_norm=kind == "row")
    (run, weights), batch = logits_program(config), harness.random_batch(config)
    found = run(batch)
    for actual, expected in zip(found, reference.transformer_logits(config, weights, *batch.values()), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)

    for name, length in (("text", 5), ("tokens", 16)):
        for position in range(length):
            changed = batch[name].copy()
            changed[:, position] = (changed[:, position] + 1) % 100
            moved = np.concatenate(
                [(a != b).any((0, 2)) for a, b in zip(run(batch | {name: changed}), found, strict=True)]
            )
            first = position if name == "text" else 5 + position + 1  # an image token is the next position's input
            assert not moved[:first].any()
            assert moved[first : first + 1].all()


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"n_layers": 4, "attention": KINDS, "qk_norm": True, "z_loss": 0.01, "recompute_grad": True},
        {"mesh_shape": "data:2,model:2"},
        {"mesh_shape": "a:2,b:2", "layout": "embed_dim:a,heads:b,vocab_dim:b", "qk_norm": True},
    ],
)
def test_loss_matches_numpy_and_gradients_match_finite_differences(keys):
    config = harness.dalle_config(**keys)
    batch = harness.random_batch(config)

    def loss(mesh, batch):
        model = Transformer(mesh, config, training=True)
        return harness.with_gradients(mesh, model.loss(model.prepare(batch))[0])

    inputs = batch | {"weight": np.ones(4, np.float32), "noise": np.arange(4, dtype=np.int32)}
    program = harness.mesh_program(config, inputs, loss)
    weights, found = program.shake(), program(inputs)

    def expected(weights):
        return reference.transformer_loss(config, weights, *batch.values())

    assert found["loss"] == pytest.approx(expected(weights), rel=1e-5)
    reference.assert_gradients_match_differences(expected, weights, found)


def sampler(config, inputs):
    def sample(mesh, batch):
        return sampling.sample(
            Transformer(mesh, config, training=False), batch, two_passes=True, keep_logits=True
        )._asdict()

    return harness.mesh_program(config, inputs, sample)


def sampling_inputs(config, **controls):
    size, batch = config.train_batch_size, harness.random_batch(config)
    given = np.where(np.arange(config.image_grid**2) < 6, batch["tokens"], sampling.NOT_GIVEN).astype(np.int32)
    controls = {"guidance": 2.5, "temperature": 1.0, "top_k": 0, "top_p": 1.0} | controls
    arrays = {name: np.full(size, x, np.int32 if name == "top_k" else np.float32) for name, x in controls.items()}
    return {"text": batch["text"], "given": given, "noise": np.arange(size, dtype=np.int32), **arrays}


@pytest.mark.parametrize(("kind", "mesh"), [*((kind, None) for kind in KINDS), ("row", "data:2,model:2")])
def test_the_cached_sampler_matches_the_whole_sequence_with_guidance_and_a_primed_image(kind, mesh, monkeypatch):
    monkeypatch.setattr(cache, "PAGE", 4)  # 21 positions: the text fills more than a page, and the last is part full
    config = harness.dalle_config(attention=kind, mesh_shape=mesh, qk_norm=kind == "conv")
    inputs = sampling_inputs(config)
    program = sampler(config, inputs)
    weights, found = program.shake(), program(inputs)
    weights["dalle/output/text"] = np.zeros([16, 256])  # sampling has no use for it

    tokens, blank = found["tokens"], np.full_like(inputs["text"], config.text_vocab_size - 1)
    with_caption, without = (
        reference.transformer_logits(config, weights, text, tokens)[1] for text in (inputs["text"], blank)
    )
    np.testing.assert_array_equal(tokens[:, :6], inputs["given"][:, :6])
    np.testing.assert_allclose(found["logits"], without + 2.5 * (with_caption - without), atol=3e-4)
    evidence = reference.log_softmax(with_caption) - reference.log_softmax(without)
    np.testing.assert_allclose(
        found["score"], np.take_along_axis(evidence, tokens[..., None], -1).sum((1, 2)), atol=1e-3
    )


def test_draws_follow_the_distribution_that_temperature_top_k_and_top_p_describe():
    config = harness.dalle_config(train_batch_size=4096, image_grid=1, n_layers=1, image_vocab_size=8)
    same = {"text": np.zeros([4096, 5], np.int32), "given": np.full([4096, 1], sampling.NOT_GIVEN, np.int32)}
    program = sampler(config, sampling_inputs(config) | same)
    program.shake()
    for temperature, top_k, top_p in [(1, 0, 1), (2, 0, 1), (1, 3, 1), (3, 0, 0.6), (3, 4, 0.7), (0, 0, 1), (1, 99, 1)]:
        found = program(sampling_inputs(config, temperature=temperature, top_k=top_k, top_p=top_p) | same)
        logits = found["logits"][0, 0].astype(float)
        order = np.argsort(-logits)[: top_k or None]
        p = np.exp(reference.log_softmax(logits[order] / max(temperature, 1e-9)))
        kept = np.searchsorted(p.cumsum(), top_p - 1e-9) + 1
        expected = np.zeros(8)
        expected[order[:kept]] = p[:kept] / p[:kept].sum()
        shares = np.bincount(found["tokens"][:, 0], minlength=8) / 4096
        np.testing.assert_allclose(shares, expected, atol=0.025)
        assert not shares[expected == 0].any()


def test_caption_dropout_blanks_whole_captions_at_its_rate():
    config = harness.dalle_config(train_batch_size=2000, caption_dropout=0.25)
    inputs = harness.random_batch(config) | {
        "weight": np.ones(2000, np.float32),
        "noise": np.arange(2000, dtype=np.int32),
    }

    def texts(mesh, batch):
        return {
            str(on): mtf.identity(Transformer(mesh, config, training=on).prepare(batch)["text"]) for on in (True, False)
        }

    found = harness.mesh_program(config, inputs, texts)(inputs)
    blank = (found["True"] == config.text_vocab_size - 1).all(1)
    assert blank.mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(found["True"][~blank], inputs["text"][~blank])
    np.testing.assert_array_equal(found["False"], inputs["text"])
