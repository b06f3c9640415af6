"""How pictures are drawn from a trained transformer. Checked without TensorFlow."""

from dataclasses import dataclass

from mesh_dalle.config.options import Options, option
from mesh_dalle.errors import UserError

MAX_SAMPLES = 100_000  # in one call, candidates included
PROMPT_JUDGE = "google/siglip-base-patch16-224"
NOT_GIVEN = -1  # in place of a token that is left for the sampler to draw
# What a batch holds for each sample besides its texts, `given` and `noise`: inputs, so that one graph serves all.
CONTROLS = ("guidance", "plausibility", "temperature", "top_k", "top_p")


@dataclass(frozen=True)
class Sampling(Options):
    n: int = option(1, "N", "pictures of each prompt", "a whole number from 1 up", ge=1, lt=2**31)
    seed: int = option(0, "S", "the same seed draws the same pictures", "a whole number")
    guidance: float = option(1.0, "G", "above 1 follows the prompt more closely", "0 or more; 1 turns it off", ge=0)
    temperature: float = option(1.0, "T", "0 takes the likeliest token", "0 or more; 0 takes the likeliest token", ge=0)
    top_k: int = option(
        0, "K", "choose among the K likeliest tokens, or all at 0", "a whole number; 0 turns it off", ge=0, lt=2**31
    )
    top_p: float = option(
        1.0, "P", "choose among the fewest tokens that hold this probability", "above 0 and at most 1", gt=0, le=1
    )
    best_of: int = option(
        0, "M", "draw M of each prompt, and keep the N that fit it best", "at least n, or 0 for off", ge=0
    )
    plausibility: float = option(
        0.1, "P", "guidance raises only tokens with this share of the best probability", "from 0 to 1", ge=0, le=1
    )
    negative_prompt: str = option("", "TEXT", "guide away from this; it needs --guidance above 1", "a text")
    rerank: str | None = option(
        None, "MODEL", f"rank with an image-text model, such as {PROMPT_JUDGE}", "a name or a folder", min_length=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.best_of < self.n:
            raise UserError(f"best_of is {self.best_of}, but must be at least n, which is {self.n}.")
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
