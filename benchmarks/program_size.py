"""The size of the training step that the XLA engine gives a TPU's compiler: python -m benchmarks.program_size"""

import contextlib
import io
import tempfile
import time

import jax

from benchmarks import commands
from mesh_dalle.config.loading import load_config
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.engines.interface import Job
from mesh_dalle.engines.xla import cost_analysis, fused_attention, step_programs
from mesh_dalle.planning.assumptions import completed

WHOLE = ["split_weights=false", "mesh_shape=data:16,model:16"]
CASES = [("dalle_coco", []), ("dalle_12b", ["n_layers=16"]), ("dalle_12b", []), ("dalle_12b", WHOLE)]


def row(name: str, settings: list[str]) -> list[str]:
    started, (config, _), file = time.monotonic(), completed(load_config(name, settings)), io.BytesIO()
    job = Job(config, choose_mesh(config, None))
    mesh = jax.sharding.AbstractMesh(tuple(job.plan.axes.values()), tuple(job.plan.axes))
    program = step_programs.training(
        mesh, job, cost_analysis.example_of(config), fused_attention.kernel_for("tpu", config)
    )
    module = program.function.trace(*program.arguments).lower(lowering_platforms=("tpu",)).compiler_ir()
    seconds = time.monotonic() - started
    module.operation.write_bytecode(file)
    sizes = (f"{len(x) / 1e6:.1f} MB" for x in (program.module, file.getvalue()))
    return [" ".join(f"`{word}`" for word in (name, *settings)), *sizes, f"{seconds:.0f} s"]


if __name__ == "__main__":
    commands.print_header("Config", "HLO", "StableHLO, with the kernels", "To build and lower it")
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):  # where no dataset gives other sizes
        for case in CASES:
            commands.print_row(*row(*case))
