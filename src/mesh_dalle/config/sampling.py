"""How pictures are drawn from a trained transformer. Checked without TensorFlow."""

import math
from dataclasses import dataclass
from numbers import Integral

from mesh_dalle.errors import UserError

MAX_SAMPLES = 100_000  # in one call, candidates included


@dataclass(frozen=True)
class Sampling:
    n: int = 1  # pictures of each prompt
    seed: int = 0
    guidance: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    best_of: int = 0  # candidates drawn for each prompt, of which the best n are kept; 0 draws n and ranks none

    def __post_init__(self) -> None:
        def whole(value: int, least: int) -> bool:
            return isinstance(value, Integral) and least <= value < 2**31

        rules = {
            "n": (whole(self.n, 1), "a whole number from 1 up"),
            "seed": (isinstance(self.seed, Integral), "a whole number"),
            "guidance": (0 <= self.guidance < math.inf, "0 or more; 1 turns it off"),
            "temperature": (0 <= self.temperature < math.inf, "0 or more; 0 takes the likeliest token"),
            "top_k": (whole(self.top_k, 0), "a whole number; 0 turns it off"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1; 1 turns it off"),
            "best_of": (self.best_of == 0 or whole(self.best_of, self.n), f"at least n, which is {self.n}"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise UserError(f"{name} is {getattr(self, name)}, but must be {wanted}.")

    @property
    def candidates(self) -> int:
        return self.best_of or self.n

    @property
    def needs_blank_caption(self) -> bool:
        return self.guidance != 1 or self.best_of > 0

    def check_count(self, prompts: int) -> None:
        if not 0 < prompts * self.candidates <= MAX_SAMPLES:
            raise UserError(f"That is {prompts * self.candidates:,} samples. One call draws 1 to {MAX_SAMPLES:,}.")
