"""Runs an exported step on four CPU replicas, in the compiler's environment: SCRIPT PROGRAM ARGUMENTS RESULTS."""

import runpy
import sys
from pathlib import Path

import jax
import numpy as np

script, program, arguments, results = sys.argv[1:]
devices = jax.devices()
compiled = devices[0].client.compile_and_load(
    *runpy.run_path(script)["compile_arguments"](Path(program).read_bytes(), devices)
)
everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, "replicas"), jax.P())
inputs = [
    jax.make_array_from_single_device_arrays(x.shape[1:], everywhere, list(map(jax.device_put, x, devices)))
    for x in np.load(arguments).values()
]
np.savez(results, *compiled.execute_sharded(inputs).disassemble_into_single_device_arrays())
