"""Compiles an HLO module with the TPU compiler, and prints its account as JSON.

This file runs alone, in the compiler's environment: python libtpu_main.py TOPOLOGY DEVICES FILE
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax.experimental import topologies
from jaxlib.mlir import ir

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def compile_arguments(hlo: bytes, devices: list[Any]) -> tuple[Any, ...]:
    """For a client's `compile`, with one replica on each device."""
    module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo), mlir.make_ir_context())
    options = compiler.get_compile_options(len(devices), 1, np.array(devices)[:, None])
    return module, _jax.DeviceList(tuple(devices)), options


def account(topology: str, count: int, hlo: bytes) -> dict[str, Any]:
    whole_chips = {"chip_config_name": "megacore"} if topology.startswith(("v4:", "v5p:")) else {}
    devices = topologies.get_topology_desc(topology, "tpu", **whole_chips).devices[:count]
    try:
        program = devices[0].client.compile(*compile_arguments(hlo, devices))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"Used ([\d.]+)([BKMGT]) of \S+ hbm|temporaries \(([\d.]+)([BKMGT])\)", str(error))
        amount, unit = filter(None, used.groups()) if used else ("0", "B")
        return {"fits": False, "memory_bytes": int(float(amount) * _UNITS[unit]), "refusal": str(error).split("\n")[0]}
    memory, cost = program.get_compiled_memory_stats(), program.cost_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    total = held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return {"fits": True, "memory_bytes": total, "flops": cost["flops"], "bytes_moved": cost["bytes accessed"]}


if __name__ == "__main__":
    print(json.dumps(account(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]).read_bytes())))
