# /// script
# requires-python = "==3.11.*"
# dependencies = ["jax==0.10.2", "jaxlib==0.10.2", "ml-dtypes==0.7.0", "numpy==2.4.6", "scipy==1.17.1"]
# ///
"""Runs an exported step on four CPU replicas: uv run --script cpu_replicas.py PROGRAM ARGUMENTS RESULTS

JAX cannot be installed beside TensorFlow 2.15. This uses its internals, so the versions are fixed.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jaxlib.mlir import ir

program, arguments, results = sys.argv[1:]
devices = jax.devices()
module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(Path(program).read_bytes()), mlir.make_ir_context())
options = compiler.get_compile_options(len(devices), 1, np.array(devices)[:, None])
compiled = devices[0].client.compile_and_load(module, _jax.DeviceList(tuple(devices)), options)
everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, "replicas"), jax.P())
inputs = [
    jax.make_array_from_single_device_arrays(x.shape[1:], everywhere, list(map(jax.device_put, x, devices)))
    for x in np.load(arguments).values()
]
np.savez(results, *compiled.execute_sharded(inputs).disassemble_into_single_device_arrays())
