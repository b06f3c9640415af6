import harness
import numpy as np
import pytest

from mesh_dalle.config import muon
from mesh_dalle.config.networks.layers import Role
from mesh_dalle.models.ops import kernels
from mesh_dalle.models.ops.network import Network
from mesh_dalle.runtime.compat import mtf, tf
from mesh_dalle.steps import optimizer, schedules
from mesh_dalle.steps.placement import lower

SHAPES = {"matrix": [40, 32], "gain": [5]}
STEPS = 4


def gradients_at(step):
    rng = np.random.default_rng(step)
    return {name: rng.normal(0, 0.01 * 4**step, shape).astype(np.float32) for name, shape in SHAPES.items()}


def optimised(config):
    """The variables at the start, and after some steps with known gradients."""

    def build(placement, inputs):
        gradients = []
        for name, shape in SHAPES.items():
            dims = [mtf.Dimension(f"d{size}", size) for size in shape]
            Network(placement.mesh, Role.VAE, tf.float32).weight(name, dims, 1.0, row_dims=len(shape) - 1)
            gradients.append(mtf.import_tf_tensor(placement.mesh, inputs[name], mtf.Shape(dims)))
        update = optimizer.apply_gradients(config, gradients, inputs["step"], placement.impl)
        return lower(placement, {}, update.operations)

    program = harness.Program(config, gradients_at(0) | {"step": np.int32(0)}, build)
    start = program.variables()
    for step in range(STEPS):
        program(gradients_at(step) | {"step": step})
    return [{name.removeprefix("vae/"): x for name, x in each.items()} for each in (start, program.variables())]


def clipped(step, name):
    norm = np.sqrt(sum((g.astype(float) ** 2).sum() for g in gradients_at(step).values()))
    return gradients_at(step)[name] * min(1, 2 / norm)


@pytest.mark.parametrize("fused", [False, True])
def test_adamw_with_bias_correction_clipping_and_the_average(fused, monkeypatch):
    monkeypatch.setattr(kernels, "is_compiled", lambda mesh_impl: fused)
    keys = {
        "lr": 0.1,
        "lr_decay": "none",
        "weight_decay": 0.5,
        "gradient_clipping": 2,
        "ema_decay": 0.2,
        "epsilon": 0.01,
    }
    start, end = optimised(harness.vae_config(**keys))
    for name, decay in (("matrix", 0.5), ("gain", 0)):
        w, m, v, average = start[name], 0, 0, 0
        for step in range(STEPS):
            g, keep = clipped(step, name), min(0.2, step / (step + 9))
            m, v = 0.9 * m + 0.1 * g, 0.96 * v + 0.04 * g * g
            w = w - 0.1 * (decay * w + m / (1 - 0.9 ** (step + 1)) / (np.sqrt(v / (1 - 0.96 ** (step + 1))) + 0.01))
            average = keep * average + (1 - keep) * w
        np.testing.assert_allclose(end[name], w, atol=1e-5)
        np.testing.assert_allclose(end[name + optimizer.AVERAGE_SUFFIX], average, atol=1e-5)


def test_adafactor_keeps_only_rows_and_columns_of_a_matrix():
    start, end = optimised(harness.vae_config(optimizer="adafactor", lr=0.1, lr_decay="none", gradient_clipping=2))
    w, rows, columns = start["matrix"], 0, 0
    for step in range(STEPS):
        g, keep = clipped(step, "matrix"), 1 - (step + 1) ** -0.8
        rows, columns = keep * rows + (1 - keep) * (g * g).sum(1), keep * columns + (1 - keep) * (g * g).sum(0)
        update = g / np.sqrt(np.outer(rows, columns) / rows.sum())
        w = w - 0.1 * np.sqrt((w * w).mean()) * update / max(1, np.sqrt((update**2).mean()))
    np.testing.assert_allclose(end["matrix"], w, atol=1e-5)
    assert sorted(x.size for name, x in end.items() if name.startswith("matrix/")) == [32, 40]


def test_muon_steps_along_the_momentums_singular_vectors_and_leaves_the_rest_to_adam():
    keys = {"lr": 0.1, "lr_decay": "none", "weight_decay": 0.5, "gradient_clipping": 2}
    (start, end), (_, adams) = (optimised(harness.vae_config(optimizer=name, **keys)) for name in ("muon", "adam"))
    w, m = start["matrix"], 0
    for step in range(STEPS):
        m = 0.9 * m + clipped(step, "matrix")
        u, s, v = np.linalg.svd(clipped(step, "matrix") + 0.9 * m, full_matrices=False)
        s /= (s**8).sum() ** (1 / 8)
        for a, b, c in muon.PASSES:
            s = a * s + b * s**3 + c * s**5
        w = w - 0.1 * (0.5 * w + 0.2 * 40**0.5 * u * s @ v)
    np.testing.assert_allclose(end["matrix"], w, atol=1e-4)
    assert (end["gain"] == adams["gain"]).all() and [name for name in end if name.startswith("matrix/")] == [
        "matrix/optimizer/m"
    ]


def test_muons_passes_bring_every_singular_value_in_their_range_near_to_one():
    s = np.geomspace(muon.LEAST, 1.01, 10_000)  # a little over 1, for rounding
    for a, b, c in muon.PASSES:
        s = a * s + b * s**3 + c * s**5
    assert s.min() > 0.7 and s.max() < 1.3


RATE = {"lr": 2.0, "warmup_steps": 10, "lr_decay_end": 110}
QUARTER = (1 + 0.5**0.5) / 2  # what is left of a cosine a quarter of the way through


@pytest.mark.parametrize(
    ("schedule", "keys", "expected"),
    [
        ("learning_rate", RATE, {0: 0.2, 4: 1, 9: 2, 10: 2, 35: 0.2 + 1.8 * QUARTER, 60: 1.1, 110: 0.2, 999: 0.2}),
        ("learning_rate", RATE | {"lr_decay": "linear"}, {10: 2, 35: 1.55, 60: 1.1, 110: 0.2, 999: 0.2}),
        ("learning_rate", RATE | {"lr_decay": "cooldown"}, {4: 1, 10: 2, 88: 2, 99: 1.1, 110: 0.2, 999: 0.2}),
        ("learning_rate", RATE | {"lr_decay": "cooldown", "cooldown_fraction": 0.8}, {22: 2, 66: 1.1, 110: 0.2}),
        ("learning_rate", RATE | {"lr_decay": "none", "warmup_steps": 0}, {0: 2, 60: 2, 110: 2, 999: 2}),
        (
            "temperature",
            {"temp": 0.2, "temp_anneal_steps": 100},
            {0: 1, 25: 0.2 + 0.8 * QUARTER, 50: 0.6, 100: 0.2, 999: 0.2},
        ),
        (
            "temperature",
            {"temp": 0.2, "temp_anneal_steps": 100, "temp_schedule": "linear"},
            {0: 1, 25: 0.8, 100: 0.2, 999: 0.2},
        ),
        ("temperature", {"temp": 0.2, "temp_anneal_steps": 0}, {0: 0.2, 999: 0.2}),
        ("kl_weight", {"kl_weight": 6, "kl_anneal_steps": 100}, {0: 0, 25: 6 - 6 * QUARTER, 50: 3, 100: 6, 999: 6}),
        ("average_decay", {"ema_decay": 0.9}, {0: 0, 9: 0.5, 81: 0.9, 999: 0.9}),
    ],
)
def test_schedules_at_their_start_middle_end_and_beyond(schedule, keys, expected):
    config = harness.vae_config(**keys)
    found = harness.evaluate_tf(
        lambda: {step: getattr(schedules, schedule)(config, tf.constant(step)) for step in expected}
    )
    assert found == pytest.approx(expected, abs=1e-6)


def test_no_weight_is_overwritten_before_both_adversaries_have_their_gradients():
    operations = harness.trainer(
        harness.vae_config(discriminator_weight=1, discriminator_channels=2)
    ).graph.get_operations()
    norms_before = {}
    for op in operations:  # in the order that they were made
        earlier = [*(x.op for x in op.inputs), *op.control_inputs]
        norms_before[op] = set().union([op] * (op.type == "L2Loss"), *(norms_before.get(x, ()) for x in earlier))
    updates = [op for op in operations if op.type == "ResourceApplyAdam"]
    assert updates and all(len(norms_before[op]) == len(updates) for op in updates)
