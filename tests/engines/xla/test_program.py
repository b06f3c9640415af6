"""What the lowered step holds: its size, and the collectives that `plan` prices."""

import json
import math
import re

import harness
import jax
import numpy as np
import pytest

from mesh_dalle.config import sizes
from mesh_dalle.engines.xla import step_programs
from mesh_dalle.engines.xla.engine import keep_tensorflow_on_the_cpu
from mesh_dalle.planning import costs

_COLLECTIVE = re.compile(
    r"stablehlo\.(all_reduce|all_gather|reduce_scatter|all_to_all)\W.*?replica_groups = .*?tensor<\d+x(\d+)xi64>"
    r".*? : \(tensor<([\dx]*)b?f(\d+)>\) ->",
    re.DOTALL,
)
WIDE = {"n_embd": 128, "n_heads": 16, "train_batch_size": 16, "image_grid": 8}
SPLIT = {"split_weights": True}


def program_of(config):
    keep_tensorflow_on_the_cpu()
    job = harness.job_of(config)
    mesh = jax.sharding.AbstractMesh(tuple(job.plan.axes.values()), tuple(job.plan.axes))
    return step_programs.training(mesh, job, harness.random_batch(config) | {"step": np.int32(0)})


def text_of(program):
    return program.function.trace(*program.arguments).lower(lowering_platforms=("tpu",)).as_text()


def bytes_sent(text):
    total = 0
    for kind, ways, shape, bits in _COLLECTIVE.findall(text):
        size, ways = math.prod(json.loads(f"[{shape.replace('x', ',')}1]")) * int(bits) / 8, int(ways)
        total += size * (1 - 1 / ways) * {"all_reduce": 2, "all_gather": ways}.get(kind, 1)
    return total


@pytest.mark.slow_unless("keys2")
@pytest.mark.parametrize(
    "keys",
    [
        {"mesh_shape": "data:4", "split_optimizer_state": True},
        {"mesh_shape": "model:16", "bf_16": True, "recompute_grad": True},
        {"mesh_shape": "data:8,model:2", "bf_16": True, "recompute_grad": True, **SPLIT},
        {"mesh_shape": "data:16", "optimizer": "muon", **SPLIT},
        {"mesh_shape": "data:2,model:4", "optimizer": "muon", **harness.ROTARY_AND_FACTORED},
        {"mesh_shape": "a:2,b:4", "layout": "embed_dim:a,heads:b,intermediate_expanded:b,vocab_dim:b"},
    ],
)
def test_plan_prices_the_collectives_that_the_program_has(keys):
    config = harness.dalle_config(**WIDE, **keys)
    plan, program = harness.job_of(config).plan, program_of(config)
    assert costs.bytes_sent(config, plan) == pytest.approx(bytes_sent(text_of(program)), rel=0.03)
    held = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in program.arguments[1].values())
    assert 4 * held == sizes.state_bytes(config, plan)


def test_masks_and_angles_are_made_in_the_program():
    keys = {"attention": ["dense", "row"], "positions": "rotary", "text_seq_len": 128, "image_grid": 16}
    text = text_of(program_of(harness.dalle_config(**keys)))
    constants = re.findall(r'constant dense<(?:"|\[).*?> : tensor<([\dx]+)x[a-z]', text)
    assert 0 < max(math.prod(map(int, shape.split("x"))) for shape in constants) <= 384


@pytest.mark.slow
def test_with_split_weights_a_deeper_model_has_no_more_products_in_its_program():
    keys = {"mesh_shape": "data:2", "recompute_grad": True, **SPLIT}
    shallow, deep = (text_of(program_of(harness.dalle_config(n_layers=n, **keys))) for n in (8, 16))
    for operation in ("dot", "all_gather", "reduce_scatter"):
        assert 0 < shallow.count(f"stablehlo.{operation}") == deep.count(f"stablehlo.{operation}")
