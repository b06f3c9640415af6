"""Compiles each shipped TPU config for its accelerator, and prints a table: python -m benchmarks.plans [CONFIG]..."""

import sys

from benchmarks import commands

ACCELERATORS = {
    "vae_example": "v3-8",
    "dalle_example": "v3-8",
    "vae_coco": "v3-32",
    "dalle_coco": "v3-32",
    "vae_paper": "v3-128",
    "dalle_12b": "v3-256",
}
COLUMNS = [
    "Config",
    "For",
    "Parameters",
    "Fits",
    "GiB",
    "Useful TFLOP",
    "Compiled TFLOP",
    "GB moved",
    "Step at least",
]


def plan(config: str) -> dict:
    return commands.figures("plan", "--model", config, "--accelerator", ACCELERATORS[config])


def row(config: str) -> list[str]:
    found = plan(config)
    cells = [
        f"`{config}`",
        found["accelerator"],
        f"{found['parameters'] / 1e6:,.1f} M",
        "yes" if found["fits"] else "NO",
    ]
    cells += [f"{found['memory_bytes'] / 2**30:.1f}", f"{found['model_flops'] / 1e12:.4g}"]
    if found["fits"]:
        cells += [f"{found['compiled_flops'] / 1e12:.4g}", f"{found['bytes_moved'] / 1e9:,.1f}"]
        cells += [f"{found['min_step_seconds']:.3g} s"]
    return cells


if __name__ == "__main__":
    commands.print_header(*COLUMNS)
    for name in sys.argv[1:] or ACCELERATORS:
        commands.print_row(*row(name))
