"""Accelerators: how many devices a name such as v3-32 or h100-8 stands for, and what a device can do."""

import math
import re
from dataclasses import dataclass

from mesh_dalle.errors import UserError


@dataclass(frozen=True)
class Generation:
    """The makers' figures for one device, which is a core on v2, v3 and TPU7x, and otherwise a chip."""

    name: str
    kind: str  # as its driver names it, in `PEAKS`
    memory_gib: int
    memory_gb_per_second: float
    link_gb_per_second: float  # to the other devices, each way
    suffixes: tuple[int, int]  # the smallest and the largest
    suffix_per_device: int = 1
    devices_per_chip: int = 1

    @property
    def is_tpu(self) -> bool:
        return self.kind.startswith("TPU")

    @property
    def memory_bytes(self) -> int:
        return self.memory_gib * 2**30


_GENERATIONS = {
    each.name: each
    for each in (
        Generation("v2", "TPU v2", 8, 350, 124, (8, 512), devices_per_chip=2),
        Generation("v3", "TPU v3", 16, 450, 164, (8, 2048), devices_per_chip=2),
        Generation("v4", "TPU v4", 32, 1200, 300, (8, 8192), suffix_per_device=2),
        Generation("v5e", "TPU v5e", 16, 819, 200, (1, 256)),
        Generation("v5p", "TPU v5p", 95, 2765, 600, (8, 12288), suffix_per_device=2),
        Generation("v6e", "TPU v6e", 32, 1640, 400, (1, 256)),
        Generation("tpu7x", "TPU7x", 96, 3690, 300, (8, 18432), devices_per_chip=2),
        Generation("t4", "Tesla T4", 15, 320, 16, (1, 8192)),  # with error correction on, as is the L4's
        Generation("p100", "Tesla P100-PCIE-16GB", 16, 732, 16, (1, 8192)),
        Generation("l4", "NVIDIA L4", 22, 300, 32, (1, 8192)),
        Generation("rtx4090", "NVIDIA GeForce RTX 4090", 24, 1008, 32, (1, 8192)),
        Generation("a100", "NVIDIA A100-SXM4-40GB", 40, 1555, 300, (1, 8192)),
        Generation("a100-80gb", "NVIDIA A100-SXM4-80GB", 80, 2039, 300, (1, 8192)),
        Generation("h100", "NVIDIA H100 80GB HBM3", 80, 3350, 450, (1, 8192)),
        Generation("h200", "NVIDIA H200", 141, 4800, 450, (1, 8192)),
    )
}
_IN_THREE_AXES = ("v4", "v5p", "tpu7x")


@dataclass(frozen=True)
class Accelerator:
    name: str
    generation: Generation
    devices: int

    @property
    def hosts(self) -> int:
        """Of a TPU."""
        if self.generation.name in ("v5e", "v6e") and self.devices <= 8:
            return 1
        return self.devices // (4 * self.generation.devices_per_chip)

    @property
    def topology(self) -> str:
        """As libtpu names it: the most compact arrangement of the chips, in at least one board of four."""
        chips = max(4, self.devices // self.generation.devices_per_chip)
        in_three = self.generation.name in _IN_THREE_AXES
        sides = [4, 4, 4] if in_three and chips >= 64 else [2, 2, 1] if in_three else [2, 2]
        for factor in range(chips, 1, -1):  # primes, largest first
            while chips // math.prod(sides) % factor == 0 and all(factor % d for d in range(2, factor)):
                sides[min(reversed(range(len(sides))), key=sides.__getitem__)] *= factor
        return f"{self.generation.name}:{'x'.join(map(str, sides))}"


def parse_accelerator(name: str) -> Accelerator:
    match = re.fullmatch(r"([-\w]+)-(\d{1,5})", name.lower().replace("v5litepod-", "v5e-"), re.ASCII)
    if not match or match[1] not in _GENERATIONS:
        raise UserError(
            f"Unknown accelerator {name!r}. Write it as v3-32 or t4-1; the kinds are {', '.join(_GENERATIONS)}."
        )
    generation, suffix = _GENERATIONS[match[1]], int(match[2])
    smallest, largest = generation.suffixes
    if not smallest <= suffix <= largest:
        raise UserError(f"There is no {name}: sizes run from {smallest} to {largest}.")
    whole_cubes = generation.name in _IN_THREE_AXES and suffix % 128 == 0
    if generation.is_tpu and (suffix == 2 or (suffix & (suffix - 1) and not whole_cubes)):
        raise UserError(
            f"There is no {name}: sizes double from 4 up, and v4, v5p and tpu7x also come in multiples of 128."
        )
    return Accelerator(name, generation, suffix // generation.suffix_per_device)


# FLOP/s of one device's dense matmuls in bfloat16 and in float32, from the makers' data sheets, by a pattern for the
# name that its driver gives. By default a TPU rounds float32 operands to bfloat16, and a GPU since the A100 to TF32.
PEAKS = {
    "TPU v2": (23e12, 23e12),
    "TPU v3": (61.5e12, 61.5e12),
    "TPU v4": (275e12, 275e12),
    "TPU v5(e| lite)": (197e12, 197e12),
    "TPU v5p?": (459e12, 459e12),
    "TPU v6(e| lite)": (918e12, 918e12),
    "TPU7x": (1153.5e12, 1153.5e12),
    "Tesla T4": (8.1e12, 8.1e12),  # it has no bfloat16 units
    "Tesla P100-PCIE-16GB": (9.3e12, 9.3e12),  # nor has this
    "NVIDIA GeForce RTX 4090": (165e12, 82.6e12),
    "NVIDIA L4": (121e12, 60e12),
    "NVIDIA A100[- ](SXM4-|PCIE-)?[48]0GB( PCIe)?": (312e12, 156e12),
    "NVIDIA H100 PCIe": (756e12, 378e12),
    "NVIDIA (H100 80GB HBM3|H200)": (989e12, 494e12),
}


def peak_flops(device_kind: str, *, bfloat16: bool) -> float:
    """0 where it is not known."""
    peaks = next((peaks for pattern, peaks in PEAKS.items() if re.fullmatch(pattern, device_kind)), (0.0, 0.0))
    return peaks[0 if bfloat16 else 1]
