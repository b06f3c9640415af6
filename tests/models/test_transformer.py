import harness
import numpy as np
import pytest
import reference_models as reference

from mesh_dalle.config.loading import replace
from mesh_dalle.config.sampling import NOT_GIVEN
from mesh_dalle.models import augmentation, sampler
from mesh_dalle.models.ops import cache, noise
from mesh_dalle.models.transformer import Transformer
from mesh_dalle.runtime.compat import mtf

KINDS = ["dense", "row", "column", "conv"]
POSITIONS = dict(zip(KINDS, ["learned", "rotary"] * 2, strict=True))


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
    config = harness.dalle_config(attention=kind, qk_norm=kind == "row", positions=POSITIONS[kind])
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
        {"n_layers": 1, "mesh_shape": "data:2,model:2"},
        {"n_layers": 4, "n_heads": 1, "attention": KINDS, "z_loss": 0.01, **harness.ROTARY_AND_FACTORED},
        {"n_layers": 4, "attention": KINDS, "image_grid": "3x5", "positions": "rotary"},
        {"n_layers": 1, "mesh_shape": "a:2,b:2", "layout": "embed_dim:a,heads:b,vocab_dim:b", "qk_norm": True},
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


def test_leaving_out_the_logits_past_the_longest_caption_changes_no_loss_or_gradient():
    config = harness.dalle_config(text_seq_len=9, n_layers=1, caption_noise=0.5)
    inputs = harness.random_batch(config) | {"weight": np.ones(4, np.float32), "noise": np.arange(4, dtype=np.int32)}
    inputs["text"][:, 3:], inputs["text"][:, :3] = config.text_vocab_size - 1, [5, 6, 7]

    def found(longest, mesh_shape=None):
        def loss(mesh, batch):
            model = Transformer(mesh, config, training=True, longest_caption=longest)
            loss, sums = model.loss(model.prepare(batch))
            return harness.with_gradients(mesh, loss) | sums

        return harness.mesh_program(replace(config, {"mesh_shape": mesh_shape}), inputs, loss)(inputs)

    whole = found(None)
    harness.assert_same_variables(found(3, "data:2,model:2"), whole, 1e-5)
    assert found(2)["text_tokens"] < whole["text_tokens"]


def sampler_program(config, inputs):
    def sample(mesh, batch):
        return sampler.sample(
            Transformer(mesh, config, training=False), batch, two_passes=True, keep_logits=True
        )._asdict()

    return harness.mesh_program(config, inputs, sample)


@pytest.mark.parametrize(("kind", "mesh"), [*((kind, None) for kind in KINDS), ("row", "data:2,model:2")])
def test_the_cached_sampler_matches_the_whole_sequence_with_guidance_and_a_primed_image(kind, mesh, monkeypatch):
    monkeypatch.setattr(cache, "PAGE", 4)  # 21 positions: the text fills more than a page, and the last is part full
    config = harness.dalle_config(attention=kind, mesh_shape=mesh, n_layers=1 if mesh else 2, qk_norm=kind == "conv")
    inputs = harness.sampling_inputs(config)
    program = sampler_program(config, inputs)
    weights, found = program.shake(), program(inputs)
    weights["dalle/output/text"] = np.zeros([16, 256])  # sampling has no use for it

    tokens, blank = found["tokens"], np.full_like(inputs["text"], config.text_vocab_size - 1)
    with_caption, without = (
        reference.transformer_logits(config, weights, text, tokens)[1] for text in (inputs["text"], blank)
    )
    np.testing.assert_array_equal(tokens[:, :6], inputs["given"][:, :6])
    np.testing.assert_allclose(found["logits"], without + 2.5 * (with_caption - without), atol=3e-4)
    likely = reference.log_softmax(with_caption)
    evidence = likely + np.minimum(likely - reference.log_softmax(without), 1)
    np.testing.assert_allclose(
        found["score"], np.take_along_axis(evidence, tokens[..., None], -1).sum((1, 2)), atol=1e-3
    )


def test_the_cached_sampler_turns_its_queries_and_keys_and_draws_a_token_in_two_parts():
    config = harness.dalle_config(
        attention=["conv", "column"], n_heads=1, image_grid="5x3", **harness.ROTARY_AND_FACTORED
    )
    inputs = harness.sampling_inputs(config, guidance=1.0, temperature=0.0)
    program = sampler_program(config, inputs)
    weights, found = program.shake() | {"dalle/output/text": np.zeros([16, 256])}, program(inputs)
    _, low, high = reference.transformer_logits(config, weights, inputs["text"], found["tokens"])
    np.testing.assert_allclose(found["logits"], high, atol=3e-4)
    np.testing.assert_array_equal(found["tokens"][:, :6], inputs["given"][:, :6])
    np.testing.assert_array_equal(found["tokens"][:, 6:], (low.argmax(-1) + 42 * high.argmax(-1))[:, 6:])


def test_draws_follow_the_distribution_that_temperature_top_k_and_top_p_describe():
    config = harness.dalle_config(train_batch_size=4096, image_grid=1, n_layers=1, image_vocab_size=8)
    same = {"text": np.zeros([4096, 5], np.int32), "given": np.full([4096, 1], NOT_GIVEN, np.int32)}
    program = sampler_program(config, harness.sampling_inputs(config) | same)
    program.shake()
    for temperature, top_k, top_p in [(1, 0, 1), (2, 0, 1), (1, 3, 1), (3, 0, 0.6), (3, 4, 0.7), (0, 0, 1), (1, 99, 1)]:
        found = program(harness.sampling_inputs(config, temperature=temperature, top_k=top_k, top_p=top_p) | same)
        logits = found["logits"][0, 0].astype(float)
        order = np.argsort(-logits)[: top_k or None]
        p = np.exp(reference.log_softmax(logits[order] / max(temperature, 1e-9)))
        kept = np.searchsorted(p.cumsum(), top_p - 1e-9) + 1
        expected = np.zeros(8)
        expected[order[:kept]] = p[:kept] / p[:kept].sum()
        shares = np.bincount(found["tokens"][:, 0], minlength=8) / 4096
        np.testing.assert_allclose(shares, expected, atol=0.025)
        assert not shares[expected == 0].any()


def test_guidance_raises_no_implausible_code_and_rules_none_out():
    config = harness.dalle_config(train_batch_size=8192, image_grid=1, n_layers=1, image_vocab_size=16)
    same = {"text": np.zeros([8192, 5], np.int32), "given": np.full([8192, 1], NOT_GIVEN, np.int32)}
    program = sampler_program(config, harness.sampling_inputs(config) | same)
    program.shake()
    untold, told = (
        reference.log_softmax(program(harness.sampling_inputs(config, guidance=x) | same)["logits"][0, 0])
        for x in (0, 1)
    )
    guided, plausible = untold + 2 * (told - untold), told >= told.max() + np.log(0.6)
    assert (guided > told + 0.5)[~plausible].any()
    expected = np.exp(reference.log_softmax(np.where(plausible, guided, np.minimum(guided, told))))
    assert expected[~plausible].sum() > 0.05
    tokens = program(harness.sampling_inputs(config, guidance=2, plausibility=0.6) | same)["tokens"]
    np.testing.assert_allclose(np.bincount(tokens[:, 0], minlength=16) / 8192, expected, atol=0.015)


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


def augmented(operation, ids, **settings):
    def build(mesh, batch):
        return {"ids": operation(batch["ids"], noise.Noise(batch["noise"]).rows("test"), **settings)}

    inputs = {"ids": ids, "noise": np.arange(len(ids), dtype=np.int32)}
    return harness.mesh_program(harness.dalle_config(train_batch_size=len(ids)), inputs, build)(inputs)["ids"]


def test_caption_noise_adds_tokens_on_all_sides_and_keeps_the_caption_in_order():
    own, padding = [997, 998, 999], 1000
    text = np.array([[*own, *[padding] * 9]] * 2000 + [[*own * 4]], np.int32)
    noisy = augmented(augmentation.insert_tokens, text, rate=0.25, first_common=256, padding_id=padding)
    assert (noisy[-1] == text[-1]).all()  # no room
    noisy = noisy[:-1][np.isin(noisy[:-1], own).sum(1) == 3]
    assert len(noisy) > 1980 and (noisy[np.isin(noisy, own)].reshape(-1, 3) == own).all()
    assert (np.diff((noisy == padding).astype(int)) >= 0).all()
    lengths, first, last = (noisy != padding).sum(1), (noisy == 997).argmax(1), (noisy == 999).argmax(1)
    assert (lengths > 3).mean() == pytest.approx(0.25, abs=0.03)
    assert first.max() == (lengths - 1 - last).max() == augmentation.MOST_INSERTED and (last - first).max() > 4


def test_token_noise_replaces_a_share_that_varies_between_images_with_any_code():
    tokens = np.full([2000, 400], -1, np.int32)
    noisy = augmented(augmentation.replace_tokens, tokens, largest_share=0.6, codes=10)
    shares = (noisy != tokens).mean(1)
    np.testing.assert_allclose(np.quantile(shares, [0.1, 0.5, 0.9]), [0.06, 0.3, 0.54], atol=0.02)
    np.testing.assert_allclose(np.bincount(noisy[noisy != tokens]) / (noisy != tokens).sum(), [0.1] * 10, atol=0.005)


def test_token_noise_changes_what_training_reads_and_neither_its_targets_nor_an_evaluation():
    config = harness.dalle_config(token_noise=1.0)
    batch = harness.random_batch(config)
    inputs = batch | {"weight": np.ones(4, np.float32), "noise": np.arange(4, dtype=np.int32)}

    def losses(mesh, batch):
        models = {name: Transformer(mesh, config, training=name == "training") for name in ("training", "evaluation")}
        found = {name: model.loss(model.prepare(batch))[1]["image_loss"] / 4 for name, model in models.items()}
        keys = noise.Noise(batch["noise"]).rows("image_tokens")
        return found | {"read": augmentation.replace_tokens(batch["tokens"], keys, largest_share=1.0, codes=100)}

    program = harness.mesh_program(config, inputs, losses)
    weights, found = program.shake(), program(inputs)
    assert (found["read"] != batch["tokens"]).any()
    for name, read in {"training": found["read"], "evaluation": batch["tokens"]}.items():
        log_p = reference.log_softmax(reference.transformer_logits(config, weights, batch["text"], read)[1])
        assert found[name] == pytest.approx(-np.take_along_axis(log_p, batch["tokens"][..., None], -1).mean(), rel=1e-5)
