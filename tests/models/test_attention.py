import math

import harness
import numpy as np
import pytest
import reference_models as reference

from mesh_dalle.config.extent import Extent
from mesh_dalle.models.ops import attention, dimensions
from mesh_dalle.models.ops.noise import Noise
from mesh_dalle.runtime.compat import mtf

KINDS = ["dense", "row", "column", "conv"]


def attention_program(pattern, size=4, dropout=0.0):
    """The result, and the gradients of its product with `dy`."""
    shape = [2, 2, pattern.text + pattern.grid.area, size]
    rng = np.random.default_rng(0)
    inputs = {name: rng.normal(size=shape).astype(np.float32) for name in ("q", "k", "v", "dy")}
    inputs["noise"] = np.arange(2, dtype=np.int32)

    def attend(mesh, batch):
        dims = [
            dimensions.batch(2),
            mtf.Dimension("heads", 2),
            mtf.Dimension("length", shape[2]),
            mtf.Dimension("d", size),
        ]
        q, k, v, dy = (mtf.reshape(batch[name], dims) for name in ("q", "k", "v", "dy"))
        keys = Noise(batch["noise"]).rows("test", dims[1:3]) if dropout else None
        out = attention.attend(q, k, v, pattern, dropout, keys)
        return {"out": out} | dict(zip("qkv", mtf.gradients([out], [q, k, v], [dy]), strict=True))

    return harness.mesh_program(harness.dalle_config(train_batch_size=2), inputs, attend), inputs


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("text", "grid", "kernel"), [(3, "5x4", 3), (1, 1, 3), (2, "2x5", 11), (260, 17, 11)])
def test_the_tiled_result_equals_a_masked_square(kind, text, grid, kernel):
    program, inputs = attention_program(attention.Pattern(kind, text, grid := Extent.of(grid), kernel))
    found, mask = program(inputs), reference.attention_mask(kind, text, grid, kernel)
    qkv = {name: inputs[name].astype(float) for name in "qkv"}
    np.testing.assert_allclose(found["out"], reference.attention(**qkv, mask=mask), atol=1e-5)
    reference.assert_gradients_match_differences(
        lambda x: (reference.attention(**x, mask=mask) * inputs["dy"]).sum(), qkv, found
    )


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_through_dropout_match_finite_differences(kind):
    program, inputs = attention_program(attention.Pattern(kind, 3, Extent(3, 4), 3), dropout=0.3)
    found, rng = program(inputs), np.random.default_rng(1)
    plain = reference.attention(*(inputs[name] for name in "qkv"), reference.attention_mask(kind, 3, Extent(3, 4), 3))
    assert abs(found["out"] - plain).max() > 0.1
    for name in "qkv":
        direction = rng.normal(size=inputs[name].shape)
        up, down = (program(inputs | {name: inputs[name] + step * direction})["out"] for step in (0.01, -0.01))
        assert ((up - down) * inputs["dy"]).sum() / 0.02 == pytest.approx((found[name] * direction).sum(), abs=0.01)


def multiplies(kind):
    """In the matrix products of the graph itself, forward and backward, for one head."""
    program, _ = attention_program(attention.Pattern(kind, 256, Extent(32, 32), 11), size=64)
    products = [op for op in program.graph.get_operations() if "MatMul" in op.type]
    return (
        sum(math.prod(op.outputs[0].shape) * op.inputs[0].shape[-2 if op.get_attr("adj_x") else -1] for op in products)
        / 4
    )


def test_row_and_column_layers_need_at_most_six_tenths_of_the_causal_half():
    square = 6 * 64 * 1280**2
    assert square / 2 < multiplies("dense") <= 0.61 * square
    assert 0 < multiplies("row") <= 0.6 * square / 2
    assert 0 < multiplies("column") <= 0.6 * square / 2
