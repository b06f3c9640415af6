"""Cloud TPU types: how many devices a name such as v3-32 stands for."""

import re
from dataclasses import dataclass

from mesh_dalle.errors import UserError


@dataclass(frozen=True)
class Generation:
    """A device is what TensorFlow sees: a core on v2 and v3, a chip from v4 on."""

    name: str
    suffix_per_device: int
    devices_per_chip: int
    smallest_suffix: int
    largest_suffix: int


_V5E = Generation("v5e", 1, 1, 1, 256)
_GENERATIONS = {
    "v2": Generation("v2", 1, 2, 8, 512),
    "v3": Generation("v3", 1, 2, 8, 2048),
    "v4": Generation("v4", 2, 1, 8, 8192),
    "v5e": _V5E,
    "v5litepod": _V5E,
    "v5p": Generation("v5p", 2, 1, 8, 12288),
    "v6e": Generation("v6e", 1, 1, 1, 256),
}


@dataclass(frozen=True)
class Accelerator:
    name: str
    generation: Generation
    devices: int

    @property
    def hosts(self) -> int:
        if self.generation.name in ("v5e", "v6e") and self.devices <= 8:
            return 1
        return self.devices // (4 * self.generation.devices_per_chip)


def parse_accelerator(name: str) -> Accelerator:
    match = re.fullmatch(r"(\w+)-(\d{1,5})", name, re.ASCII)
    if not match or match[1] not in _GENERATIONS:
        raise UserError(f"Unknown accelerator {name!r}. Write it as v3-32; the kinds are {', '.join(_GENERATIONS)}.")
    generation, suffix = _GENERATIONS[match[1]], int(match[2])
    smallest, largest = generation.smallest_suffix, generation.largest_suffix
    if not smallest <= suffix <= largest:
        raise UserError(f"There is no {name}: sizes run from {smallest} to {largest}.")
    whole_cubes = generation.name in ("v4", "v5p") and suffix % 128 == 0
    if suffix == 2 or (suffix & (suffix - 1) and not whole_cubes):
        raise UserError(f"There is no {name}: sizes double from 4 up, and v4 and v5p also come in multiples of 128.")
    return Accelerator(name, generation, suffix // generation.suffix_per_device)
