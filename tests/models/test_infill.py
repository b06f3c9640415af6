import harness
import numpy as np
import pytest
import reference_models as reference

from mesh_dalle.config.extent import Extent
from mesh_dalle.config.sampling import NOT_GIVEN
from mesh_dalle.errors import UserError
from mesh_dalle.models import infill, sampler
from mesh_dalle.models.transformer import Transformer
from mesh_dalle.runtime.compat import tf

KEYS = {"infill": 1.0, "image_grid": "5x3", "positions": "rotary"}


@pytest.mark.parametrize("keys", [{}, {"mesh_shape": "a:2,b:2", "layout": "embed_dim:a,batch_dim:b", "n_layers": 1}])
def test_a_reordered_loss_matches_numpy_and_its_gradients_match_finite_differences(keys):
    config = harness.dalle_config(train_batch_size=8, **KEYS | keys)
    inputs = harness.random_batch(config) | {"weight": np.ones(8, np.float32), "noise": np.arange(8, dtype=np.int32)}

    def loss(mesh, batch):
        model = Transformer(mesh, config, training=True)
        prepared = model.prepare(batch)
        return harness.with_gradients(mesh, model.loss(prepared)[0]) | {x: prepared[x] for x in ("order", "text")}

    program = harness.mesh_program(config, inputs, loss)
    weights, found = program.shake(), program(inputs)
    order, is_blank = found["order"], (found["text"] == config.text_vocab_size - 1).all(1)
    assert (np.sort(order) == np.arange(15)).all() and len(np.unique(order, axis=0)) > 3
    assert 0 < is_blank.sum() < 8 and (found["text"] == inputs["text"])[~is_blank].all()

    def expected(weights):
        tokens = np.take_along_axis(inputs["tokens"], order, 1)
        return reference.transformer_loss(config, weights, found["text"], tokens, order)

    assert found["loss"] == pytest.approx(expected(weights), rel=1e-5)
    reference.assert_gradients_match_differences(expected, weights, found)


def test_the_cached_sampler_reads_every_given_cell_before_it_draws_one(engine):
    config = harness.dalle_config(mesh_shape="data:2", **KEYS)
    is_drawn = np.random.default_rng(0).random([4, 15]) < [[0.5], [0.2], [0.8], [1]]
    given = np.where(is_drawn, NOT_GIVEN, harness.random_batch(config)["tokens"]).astype(np.int32)
    inputs = harness.sampling_inputs(config, temperature=0.0) | {"given": given}

    def sample(mesh, batch):
        return sampler.sample(
            Transformer(mesh, config, training=False), batch, two_passes=True, keep_logits=True
        )._asdict()

    weights = harness.mesh_program(config, inputs, sample).shake()
    found = harness.run_on(engine, config, inputs, sample, weights)
    order = harness.evaluate_tf(lambda: infill.order_of(tf.constant(is_drawn)))
    weights["dalle/output/text"], tokens = np.zeros([16, 256]), np.take_along_axis(found["tokens"], order, 1)
    told, untold = (
        reference.transformer_logits(config, weights, inputs[x], tokens, order)[1] for x in ("text", "contrast")
    )
    np.testing.assert_allclose(found["logits"], untold + 2.5 * (told - untold), atol=3e-4)
    likeliest = np.take_along_axis(found["logits"].argmax(-1), np.argsort(order), 1)
    np.testing.assert_array_equal(found["tokens"], np.where(is_drawn, likeliest, given))


def test_a_share_of_the_examples_get_a_rectangle_or_all_around_one():
    drawn = harness.evaluate_tf(lambda: infill.rectangles(tf.range(4000), 0.3, Extent(6, 8))).reshape(-1, 6, 8)
    drawn = drawn[drawn.any((1, 2))]
    assert len(drawn) / 4000 == pytest.approx(0.3, abs=0.03)

    def is_rectangle(x):
        return (x == (x.any(1)[:, :, None] & x.any(2)[:, None]).swapaxes(1, 2)).all((1, 2))

    assert (is_rectangle(drawn) | is_rectangle(~drawn)).all() and 0.6 < is_rectangle(drawn).mean() < 0.95
    assert drawn.mean(0).min() > 0.2


def test_drawing_starts_beside_the_given_cells():
    is_drawn = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]], bool)
    found = harness.evaluate_tf(lambda: infill.order_of(tf.constant(is_drawn)))
    assert found.tolist() == [[3, 2, 1, 0], *[[0, 1, 2, 3]] * 3, [3, 2, 0, 1], [0, 1, 3, 2]]


def test_infill_needs_dense_attention():
    with pytest.raises(UserError, match="only dense attention"):
        harness.dalle_config(infill=0.2, attention="row")
