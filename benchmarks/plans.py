"""The shipped configs on three generations of TPU, by `plan`'s arithmetic: python -m benchmarks.plans"""

import contextlib
import tempfile

from benchmarks import commands
from mesh_dalle.config import memory, sizes
from mesh_dalle.config.accelerators import parse_accelerator, peak_flops
from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.loading import load_config, replace
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.planning import costs
from mesh_dalle.planning.assumptions import completed
from mesh_dalle.planning.fitting import fastest_that_fits

SMALL, COCO = ("v3-8", "v5e-1", "v6e-1"), ("v3-32", "v5e-16", "v6e-8")
ACCELERATORS = {
    "vae_example": SMALL,
    "dalle_example": SMALL,
    "vae_coco": COCO,
    "dalle_coco": COCO,
    "vae_paper": ("v3-128", "v5e-64", "v6e-32"),
    "dalle_12b": ("v3-256", "v5e-256", "v6e-256"),
}


def row(name: str, accelerator_name: str) -> list[str]:
    (config, _), accelerator = completed(load_config(name)), parse_accelerator(accelerator_name)
    is_its_own = accelerator_name == ACCELERATORS[name][0]
    changes = {} if is_its_own else fastest_that_fits(config, accelerator)
    config, device = replace(config, changes), accelerator.generation
    plan = choose_mesh(config, accelerator.devices)
    seconds = model_flops(config) / plan.devices / peak_flops(device.kind, bfloat16=config.bf_16)
    return [
        f"`{name}`, {sizes.parameters(config) / 1e6:,.1f} M" if is_its_own else "",
        accelerator_name,
        f"{memory.memory(config, plan).estimate / memory.GIB:.1f} of {device.memory_gib}",
        f"{1000 * seconds:,.2f} ms" if seconds < 0.01 else f"{1000 * seconds:,.0f} ms",
        f"{costs.communication_seconds(config, plan, device) / seconds:.0%}",
        " ".join(f"`{flag}`" for flag in memory.as_flags(changes)[1::2]),
    ]


if __name__ == "__main__":
    commands.print_header(
        "Config, parameters",
        "TPU",
        "GiB, estimated",
        "A step at the peak rate",
        "Communication, beside that",
        "`--set`",
    )
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):  # where no dataset gives other sizes
        for config_name, names in ACCELERATORS.items():
            for each in names:
                commands.print_row(*row(config_name, each))
