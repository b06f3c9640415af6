"""What `build-dataset` can be told. Nothing heavy is imported here, so `--help` can show the defaults."""

import io
import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Annotated, Any, Literal, TypeVar

from mesh_dalle import storage
from mesh_dalle.config.extent import Extent, Spelt, sides_up_to
from mesh_dalle.config.options import Options, option
from mesh_dalle.errors import UserError

MAX_IMAGE_SIZE = 2048
StoredSize = Annotated[Spelt, sides_up_to(MAX_IMAGE_SIZE)]
MAX_LOSSLESS_SIZE = 128
MAX_BPE_VARIANTS = 100
MAX_VOCAB_SIZE = 1_000_000
SHARD_BYTES = 60 << 20  # training holds several shards in memory to shuffle them
TOKENIZER_CAPTIONS = 1_000_000
EVAL_FRACTION, MAX_SKIPPED = 0.02, 0.05

_FIELD = re.compile(r"\{([^{}]*)\}")
# As in 007_cat, cat_01, cat (2) and cat12, but not in "3 cats" or mp3.
_NUMBERING = re.compile(r"^(\d+\s*[_.-]|0\d+\s|\d+$)|([\s_.-]*\(\d+\)|[\s_.-]+\d+|(?<=[^\W\d]{3})\d+)+$")


@dataclass(frozen=True)
class Source:
    path: str
    held_out: bool = False
    as_given: str = ""  # what a dataset records, where `path` has been made absolute

    def recorded(self, path: str) -> str:
        """A path within the source, as its user would write it."""
        below = path.removeprefix(self.path).lstrip("/")
        return os.path.join(self.as_given, below) if below else self.as_given


@dataclass(frozen=True)
class _BuildOptions(Options):
    """Paths are kept as they were given, because recipes hold them."""

    NAMES_FLAGS = True

    def begun_in(self: "_Group", folder: str) -> "_Group":
        vars(self)["_working_folder"] = folder
        return self

    def located(self, path: str) -> str:
        """From the folder that the build began in, which another thread may have left since."""
        return path if storage.is_remote(path) else os.path.join(vars(self).get("_working_folder", ""), path)


_Group = TypeVar("_Group", bound=_BuildOptions)


@dataclass(frozen=True)
class SourceOptions(_BuildOptions):
    """How to read the sources, where that is not obvious."""

    image_column: str | None = option(None, "NAME", "the column, key or tar extension that holds the image")
    caption_columns: tuple[str, ...] = option((), "NAME", "the same for the caption", strict=False)
    image_root: str | None = option(None, "DIR", "where a list's image paths start (default: near the list)")
    txt_captions: Literal["auto", "lines", "whole", "first"] = option(
        "auto", None, "what a .txt file of several lines holds: a caption a line, one caption, or one in its first line"
    )
    no_captions: bool = option(False, None, "take the images alone, which is all that a VAE needs")
    encoding: str = option("utf-8-sig", "NAME", "the text's encoding, such as cp1252 (default: UTF-8)")
    caption_template: str | None = option(
        None, "TEXT", "caption by the folder's or the file's name, as in 'a photo of a {folder}' or '{name}'"
    )
    keep_splits: bool | None = option(
        None, None, "follow the sources' own train and test splits, or pool them (default: follow, if there are both)"
    )

    def templated(self, folder: str, file: str = "") -> str:
        """Empty if a field is."""
        name = _NUMBERING.sub("", os.path.splitext(file)[0][:255])
        words = {"folder": folder.replace("_", " ").strip(". "), "name": re.sub(r"[\s_.-]+", " ", name).strip()}
        if not all(words[field or "folder"] for field in _FIELD.findall(self.caption_template or "")):
            return ""
        return _FIELD.sub(lambda field: words[field[1] or "folder"], self.caption_template or "")

    def __post_init__(self) -> None:
        super().__post_init__()
        used = set(_FIELD.findall(self.caption_template or ""))
        if self.caption_template is not None and (not used or used - {"", "folder", "name"}):
            raise UserError(
                "--caption-template needs {folder} or {name}, and takes no other field: 'a photo of a {name}'."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError as error:
            raise UserError(f"--encoding {self.encoding!r} is unknown. Try cp1252 or utf-16.") from error


@dataclass(frozen=True)
class Settings(_BuildOptions):
    """With the rows, these decide every byte of a dataset."""

    image_size: StoredSize = option(MISSING, "N|WxH", "the stored images' side, or width and height")  # noqa: RUF009
    fit: Literal["crop", "pad"] = option("crop", None, "crop to the centre, or pad to that shape")
    resample: Literal["smooth", "nearest"] = option("smooth", None, "nearest adds no colour, and is for pixel art")
    transparent: bool = option(False, None, "keep transparency, in place of filling it with --background")
    background: str = option("white", "COLOUR", "the colour of padding and transparency: a name or #rrggbb")
    image_format: Literal["auto", "png", "jpeg"] = option(
        "auto", None, f"auto is JPEG for smooth, opaque pictures over {MAX_LOSSLESS_SIZE} pixels, and else PNG"
    )
    tokenizer: str = option("bpe", "NAME", "bpe (trained on these captions), gpt2, a Hugging Face name, or a path")
    vocab_size: int = option(
        16_384, "N", "the most ids that bpe may have", f"from 257 to {MAX_VOCAB_SIZE}", ge=257, le=MAX_VOCAB_SIZE
    )
    add_words: bool = option(False, None, "extend --tokenizer with up to --vocab-size ids for these captions")
    bpe_dropout: float = option(
        0.0, "P", "also store each caption with merges dropped; DALL-E used 0.1", "from 0 to 1, such as 0.1", ge=0, le=1
    )
    bpe_variants: int = option(
        8, "N", "with dropout, copies of each caption", f"from 2 to {MAX_BPE_VARIANTS}", ge=2, le=MAX_BPE_VARIANTS
    )
    eval_fraction: float | None = option(
        None,
        "F",
        f"the share of images to hold out (default: {EVAL_FRACTION}, or 0 if the sources hold some out)",
        "at least 0 and under 1, such as 0.05",
        ge=0,
        lt=1,
    )
    shard_size: int = option(4096, "N", "the most images in a shard", "1 or more", ge=1)
    seed: int = option(0, "S", "the seed of the shuffle, the split and the BPE dropout")

    @classmethod
    def chosen(cls, given: Mapping[str, Any]) -> "Settings":
        """From the options that a user gave, each of which must have an effect."""
        settings = cls(**given)
        if settings.add_words and settings.tokenizer == "bpe":
            raise UserError("--add-words needs a --tokenizer to add them to.")
        if "vocab_size" in given and settings.tokenizer != "bpe" and not settings.add_words:
            raise UserError(f"--vocab-size cannot change {settings.tokenizer}. Leave it out, or pass --add-words.")
        if "bpe_variants" in given and not settings.bpe_dropout:
            raise UserError("--bpe-variants needs --bpe-dropout, such as 0.1.")
        if settings.transparent and "background" in given:
            raise UserError("--transparent leaves nothing for --background to fill. Leave one out.")
        if settings.needs_png and settings.image_format == "jpeg":
            raise UserError("A JPEG keeps neither transparency nor exact colours. Leave --image-format out.")
        return settings

    @property
    def size(self) -> Extent:
        return Extent.of(self.image_size)

    @property
    def needs_png(self) -> bool:
        return self.transparent or self.resample == "nearest"

    @property
    def part_size(self) -> int:
        """The most images whose conversion an interruption loses."""
        return min(self.shard_size, SHARD_BYTES // self.size.area)

    @property
    def stored_format(self) -> str:
        if self.image_format != "auto":
            return self.image_format
        return "png" if self.needs_png or self.size.area <= MAX_LOSSLESS_SIZE**2 else "jpeg"


@dataclass(frozen=True)
class RunOptions(_BuildOptions):
    """How a build runs. These may change between an interruption and the resumption."""

    workers: int | None = option(
        None, "N", "processes that convert images (default: one a core)", "from 1 to 1024", ge=1, le=1024
    )
    max_skipped: float | None = option(
        None,
        "F",
        f"fail if a larger share of rows is bad (default: {MAX_SKIPPED}, or a few rows of a small source)",
        "a share from 0 to 1, such as 0.5",
        ge=0,
        le=1,
    )
    overwrite: bool = option(False, None, "build afresh, in place of the dataset in DIR")
    yes: bool = option(False, None, "with --overwrite, do not ask before dropping a source that is not named")
