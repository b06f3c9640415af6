import os
import subprocess
from pathlib import Path

import harness
import numpy as np
import pytest
import uv

from mesh_dalle.config.loading import replace
from mesh_dalle.config.mesh import choose_mesh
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
    files = [Path(__file__).with_name("cpu_replicas.py"), *(tmp_path / x for x in ("step.hlo", "in.npz", "out.npz"))]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    subprocess.run([uv.find_uv_bin(), "run", "--quiet", "--script", *files], env=environment, check=True)

    results = list(np.load(tmp_path / "out.npz").values())
    np.testing.assert_allclose(results[list(step.outputs).index("loss")], [loss] * 4, rtol=1e-5)
    for part, found in zip(step.slices, results[len(step.outputs) :], strict=True):
        np.testing.assert_allclose(
            found, on_each_replica(part, after), rtol=1e-3, atol=2e-6, err_msg=part.variable.name
        )
