"""How pictures are drawn from a trained transformer. Checked without TensorFlow."""

import sys
from dataclasses import dataclass
from numbers import Integral, Real

from mesh_dalle.errors import UserError

MAX_SAMPLES = 100_000  # in one call, candidates included
NOT_GIVEN = -1  # in place of a token that is left for the sampler to draw
# What a batch holds for each sample besides its texts, `given` and `noise`: inputs, so that one graph serves all.
CONTROLS = ("guidance", "plausibility", "temperature", "top_k", "top_p")


@dataclass(frozen=True)
class Sampling:
    n: int = 1  # pictures of each prompt
    seed: int = 0
    guidance: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    best_of: int = 0  # candidates drawn for each prompt, of which the best n are kept; 0 draws n and ranks none
    plausibility: float = 0.1  # guidance raises only codes with at least this share of the best one's probability
    negative_prompt: str = ""  # what guidance leads away from
    rerank: str | None = None  # an image-text model that ranks the candidates

    def __post_init__(self) -> None:
        def whole(value: int, least: int) -> bool:
            return isinstance(value, Integral) and least <= value < 2**31

        def number(value: float, most: float = sys.float_info.max) -> bool:
            return isinstance(value, Real) and 0 <= value <= most

        rules = {
            "n": (whole(self.n, 1), "a whole number from 1 up"),
            "seed": (isinstance(self.seed, Integral), "a whole number"),
            "guidance": (number(self.guidance), "0 or more; 1 turns it off"),
            "temperature": (number(self.temperature), "0 or more; 0 takes the likeliest token"),
            "top_k": (whole(self.top_k, 0), "a whole number; 0 turns it off"),
            "top_p": (number(self.top_p, 1) and self.top_p > 0, "above 0 and at most 1; 1 turns it off"),
            "best_of": (
                whole(self.best_of, 0) and (not self.best_of or (whole(self.n, 1) and self.best_of >= self.n)),
                f"at least n, which is {self.n}",
            ),
            "plausibility": (number(self.plausibility, 1), "from 0 to 1; 0 turns it off"),
            "negative_prompt": (isinstance(self.negative_prompt, str), "a text"),
            "rerank": (self.rerank is None or (isinstance(self.rerank, str) and self.rerank), "a name or a folder"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise UserError(f"{name} is {getattr(self, name)!r}, but must be {wanted}.")
        if self.negative_prompt and self.guidance <= 1:
            raise UserError(f"guidance is {self.guidance}, but must be above 1, such as 3, for a negative prompt.")

    @property
    def candidates(self) -> int:
        return self.best_of or self.n

    @property
    def is_ranked(self) -> bool:
        return self.best_of > 0 or self.rerank is not None

    @property
    def needs_second_pass(self) -> bool:
        """Through the transformer, with a blank caption or the negative prompt."""
        return self.guidance != 1 or (self.best_of > 0 and self.rerank is None)

    def check_count(self, prompts: int) -> None:
        if not 0 < prompts * self.candidates <= MAX_SAMPLES:
            raise UserError(f"That is {prompts * self.candidates:,} samples. One call draws 1 to {MAX_SAMPLES:,}.")
