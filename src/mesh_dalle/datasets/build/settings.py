"""What `build-dataset` can be told. Nothing heavy is imported here, so `--help` can show the defaults."""

import io
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal

from mesh_dalle import storage
from mesh_dalle.errors import UserError

MAX_IMAGE_SIZE = 2048
MAX_LOSSLESS_SIZE = 128
MAX_BPE_VARIANTS = 100
MAX_VOCAB_SIZE = 1_000_000
SHARD_BYTES = 60 << 20  # training holds several shards in memory to shuffle them
TOKENIZER_CAPTIONS = 1_000_000

_CLASS_NAME = re.compile(r"\{\w*\}")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise UserError(message)


@dataclass(frozen=True)
class Source:
    path: str
    held_out: bool = False


@dataclass(frozen=True)
class SourceOptions:
    """How to read the sources, where that is not obvious."""

    image_column: str | None = None
    caption_columns: tuple[str, ...] = ()
    image_root: str | None = None
    txt_captions: Literal["auto", "lines", "whole"] = "auto"
    no_captions: bool = False
    encoding: str = "utf-8-sig"
    caption_template: str | None = None
    keep_splits: bool = False

    def caption_of_class(self, name: str) -> str:
        return _CLASS_NAME.sub(lambda _: name.replace("_", " "), self.caption_template or "")

    def __post_init__(self) -> None:
        _require(
            self.image_root is None or storage.is_folder(self.image_root), f"--image-root: no folder {self.image_root}."
        )
        _require(
            self.caption_template is None or bool(_CLASS_NAME.search(self.caption_template)),
            "--caption-template needs {} where the class's name goes, such as 'a photo of a {}'.",
        )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError as error:
            raise UserError(f"--encoding {self.encoding!r} is unknown. Try cp1252 or utf-16.") from error


@dataclass(frozen=True)
class Settings:
    """With the rows, these decide every byte of a dataset."""

    image_size: int
    fit: Literal["crop", "pad"] = "crop"
    background: str = "white"
    image_format: Literal["auto", "png", "jpeg"] = "auto"
    tokenizer: str = "bpe"
    vocab_size: int = 16_384
    add_words: bool = False
    bpe_dropout: float = 0.0
    bpe_variants: int = 8
    eval_fraction: float = 0.02
    shard_size: int = 4096
    seed: int = 0

    def __post_init__(self) -> None:
        _require(1 <= self.image_size <= MAX_IMAGE_SIZE, f"--image-size must be from 1 to {MAX_IMAGE_SIZE}.")
        _require(
            257 <= self.vocab_size <= MAX_VOCAB_SIZE,
            f"--vocab-size must be from 257 (every byte, and padding) to {MAX_VOCAB_SIZE}.",
        )
        _require(not self.add_words or self.tokenizer != "bpe", "--add-words needs a --tokenizer to add them to.")
        _require(0 <= self.bpe_dropout <= 1, "--bpe-dropout must be from 0 to 1, such as 0.1.")
        _require(2 <= self.bpe_variants <= MAX_BPE_VARIANTS, f"--bpe-variants must be from 2 to {MAX_BPE_VARIANTS}.")
        _require(0 <= self.eval_fraction < 1, "--eval-fraction must be at least 0 and under 1, such as 0.05.")
        _require(self.shard_size >= 1, "--shard-size must be 1 or more.")

    @property
    def recipe(self) -> dict[str, Any]:
        """As the manifest has it. Its `content` covers `add_words`, which earlier datasets' recipes lack."""
        return {key: value for key, value in asdict(self).items() if key != "add_words"}

    @property
    def stored_format(self) -> str:
        if self.image_format != "auto":
            return self.image_format
        return "png" if self.image_size <= MAX_LOSSLESS_SIZE else "jpeg"


@dataclass(frozen=True)
class RunOptions:
    """How a build runs. These may change between an interruption and the resumption."""

    workers: int | None = None  # None: one a core, unless the job is small
    max_skipped: float = 0.25
    overwrite: bool = False

    def __post_init__(self) -> None:
        _require(self.workers is None or 1 <= self.workers <= 1024, "--workers must be from 1 to 1024.")
        _require(0 <= self.max_skipped <= 1, "--max-skipped is a share from 0 to 1, such as 0.5.")
