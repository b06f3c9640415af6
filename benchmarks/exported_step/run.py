"""Checks and times the training step in this folder: python run.py

It needs only JAX, for the accelerator at hand, and flatbuffers.
"""

import json
import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

TOLERANCE = 0.01  # of a loss. Accelerators multiply in bfloat16 or TF32, and the CPU's losses are float32.
_TIMED_SECONDS, _STEPS_A_ROUND = 10, 5


def first_values(variables: dict[str, dict]) -> Iterator[tuple[str, np.ndarray]]:
    """Made from a seed, which keeps the folder small."""
    random = np.random.RandomState(0)
    for name, each in variables.items():
        spread = random.normal(0, each["std"], each["shape"]) if each["std"] else np.zeros(each["shape"])
        yield name, np.float32(each["mean"] + spread)


def main(folder: Path) -> None:
    facts = json.loads((folder / "step.json").read_text())
    exported = jax.export.deserialize(bytearray((folder / "step.jax").read_bytes()))
    devices = jax.devices()[: exported.nr_devices]
    if len(devices) < exported.nr_devices:
        sys.exit(f"The step was written for {exported.nr_devices} devices, and JAX sees {len(devices)}.")
    mesh = jax.sharding.Mesh(np.reshape(devices, list(facts["mesh"].values())), tuple(facts["mesh"]))
    (feature_shardings, shardings), _ = exported.in_tree.unflatten(exported.in_shardings_jax(mesh))
    state = {name: jax.device_put(x, shardings[name]) for name, x in first_values(facts["variables"])}
    # Copies of a few examples have those examples' loss and gradients, so the CPU was spared the whole batch.
    batch = {
        name: np.tile(np.int32(rows), [facts["batch"] // len(rows), 1]) for name, rows in facts["examples"].items()
    }
    batch = jax.device_put(batch, {name: feature_shardings[name] for name in batch})
    train, losses = jax.jit(exported.call, donate_argnums=1), []

    def seconds_a_step(steps: int) -> float:
        nonlocal state
        started = time.perf_counter()
        for _ in range(steps):
            outputs, state = train(batch | {"step": np.int32(len(losses))}, state)
            losses.append(outputs["loss"])
        jax.block_until_ready(state)
        return (time.perf_counter() - started) / steps

    kind = devices[0].device_kind
    print(f"{len(devices)} x {kind}; {facts['description']}")
    print(f"Compiling and the first step: {seconds_a_step(1):.1f} s")
    rounds = [seconds_a_step(len(facts["losses"]) - 1)]
    found = np.array(jax.device_get(losses))
    print("Losses here:      ", *(f"{loss:.4f}" for loss in found))
    print("Losses on the CPU:", *(f"{loss:.4f}" for loss in facts["losses"]))
    if not np.allclose(found, facts["losses"], rtol=TOLERANCE, atol=0):
        sys.exit(f"They differ by more than {TOLERANCE:.0%}.")
    while len(rounds) < 20 and sum(rounds) * _STEPS_A_ROUND < _TIMED_SECONDS:
        rounds.append(seconds_a_step(_STEPS_A_ROUND))
    seconds = statistics.median(rounds)
    rate = facts["flops"] / seconds
    peak = next((peak for pattern, peak in facts["peaks"].items() if re.fullmatch(pattern, kind)), None)
    utilisation = f"{rate / peak / len(devices):.0%}" if peak else "unknown, as this device's peak is"
    print(f"{seconds:.3g} s a step, {rate / 1e9:,.0f} GFLOP/s, utilisation {utilisation}")


if __name__ == "__main__":
    main(Path(__file__).parent)
