"""Every config key, with its type, range and default. docs/configuration.md says what each means."""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from typing_extensions import Self


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # JSON reads 1e5 as a float


# Steps and element indices are 32-bit integers on a TPU.
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_whole)]
Size = Annotated[Count, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
AttentionKind = Literal["dense", "row", "column", "conv"]

MAX_IMAGE_SIZE = 4096
MAX_SEQUENCE = 32768
VOCABULARY_MULTIPLE = 128


def padded_vocabulary(size: int) -> int:
    """Rows that a vocabulary takes: the same on every mesh, so a checkpoint fits them all."""
    return -(-size // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, protected_namespaces=())


class DatasetConfig(_Strict):
    train_path: Text
    eval_path: Text | None = None
    image_size: Annotated[Count, Field(le=MAX_IMAGE_SIZE)] = 0  # 0: the dataset's own
    tfrecords: bool | None = None
    random_crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    random_flip: bool = False


class _Common(_Strict):
    # Keys that decide which weights exist and what they mean.
    ARCHITECTURE: ClassVar[tuple[str, ...]]

    description: str = ""
    model_path: Text
    dataset: DatasetConfig
    n_channels: Annotated[Size, Field(le=3)] = 3
    seed: Count = 0
    init_from: Text | None = None

    train_steps: Size
    train_batch_size: Size = 32
    eval_batch_size: Size = Field(default_factory=lambda keys: keys["train_batch_size"])
    predict_batch_size: Size = 16
    iterations: Size = 100
    steps_per_checkpoint: Size = 1000
    max_checkpoints: Size = 5
    # Each evaluation makes a TPU compile the training step again, so by default there are at most ten.
    steps_per_eval: Size = Field(
        default_factory=lambda keys: (
            keys["steps_per_checkpoint"] * math.ceil(keys.get("train_steps", 1) / 10 / keys["steps_per_checkpoint"])
        )
    )
    eval_steps: Count = 32
    predict_steps: Count = 1

    mesh_shape: str | None = None
    layout: str | None = None
    bf_16: bool = False
    recompute_grad: bool = False
    tokens_per_mb_per_replica: Size | None = None

    optimizer: Literal["adam", "adafactor"] = "adam"
    lr: Positive = Field(default_factory=lambda keys: 5e-4 if keys["optimizer"] == "adam" else 1e-2)
    lr_decay: Literal["cosine", "linear", "none"] = "cosine"
    lr_decay_end: Size = Field(default_factory=lambda keys: keys.get("train_steps", 1))
    lr_final_fraction: Annotated[float, Field(ge=0, le=1)] = 0.1
    warmup_steps: Count = Field(default_factory=lambda keys: min(5000, keys["lr_decay_end"] // 20))
    weight_decay: Weight = 0.0
    beta_1: Rate = Field(default_factory=lambda keys: 0.9 if keys["optimizer"] == "adam" else 0.0)
    beta_2: Rate = 0.96
    epsilon: Positive = 1e-8
    epsilon_1: Positive = 1e-30
    epsilon_2: Positive = 1e-3
    gradient_clipping: Weight | None = 1.0
    ema_decay: Rate = 0.0

    @field_validator("n_channels")
    @classmethod
    def _grey_or_colour(cls, channels: int) -> int:
        if channels == 2:
            raise ValueError("use 1 for grey or 3 for colour")
        return channels

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def flat(self) -> dict[str, Any]:
        """The values by dotted key."""
        keys = self.to_json()
        return {f"dataset.{name}": value for name, value in keys.pop("dataset").items()} | keys


def _usage_weight(keys: dict[str, Any]) -> float:
    """Straight-through gradients pull harder towards a few codes, and the logit-Laplace loss is larger."""
    if keys["tokens_per_mb_per_replica"]:
        return 0.0
    soft, hard = (0.002, 0.02) if keys["reconstruction_loss"] == "mse" else (0.1, 1.0)
    return hard if keys["train_gumbel_hard"] else soft


class VaeConfig(_Common):
    ARCHITECTURE = ("n_channels", "num_tokens", "convblocks", "stack_factor", "block_type", "reconstruction_loss")

    model_type: Literal["vae"] = "vae"
    num_tokens: Annotated[Size, Field(ge=2, le=2**17)]
    convblocks: Annotated[list[Annotated[list[Size], Field(min_length=2, max_length=3)]], Field(min_length=1)]
    stack_factor: Size = 1
    block_type: Literal["residual", "bottleneck"] = "residual"
    reconstruction_loss: Literal["mse", "logit_laplace"] = "mse"

    temp_start: Positive = 1.0
    temp: Positive = 1 / 16
    temp_anneal_steps: Count = Field(default_factory=lambda keys: keys.get("train_steps", 1))
    temp_schedule: Literal["cosine", "linear"] = "cosine"
    train_gumbel_hard: bool = False
    eval_gumbel_hard: bool = True
    kl_weight: Weight = 0.0
    kl_anneal_steps: Count = 0
    usage_weight: Weight = Field(default_factory=_usage_weight)

    @field_validator("convblocks")
    @classmethod
    def _with_strides(cls, groups: list[list[int]]) -> list[list[int]]:
        return [[*group, 2][:3] for group in groups]

    @property
    def downsampling(self) -> int:
        """Pixels along one side of a cell of the grid."""
        return self.stack_factor * math.prod(stride for _, _, stride in self.convblocks)

    @property
    def image_grid(self) -> int:
        return self.dataset.image_size // self.downsampling

    @property
    def sequence_length(self) -> int:
        return self.image_grid**2

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.dataset.image_size % self.downsampling:
            raise ValueError(
                f"dataset.image_size is {self.dataset.image_size}, but stack_factor and convblocks shrink each side "
                f"{self.downsampling} times. Use a multiple of {self.downsampling}, or fewer groups."
            )
        if self.usage_weight and self.tokens_per_mb_per_replica:
            raise ValueError(
                "usage_weight needs the whole batch at once, so it cannot go with tokens_per_mb_per_replica. "
                "Set usage_weight to 0 (kl_weight works with microbatches), or remove tokens_per_mb_per_replica."
            )
        if self.block_type == "bottleneck" and any(n < 2 or width % 4 for n, width, _ in self.convblocks):
            raise ValueError("convblocks: bottleneck groups need 2 or more layers, and channels in multiples of 4.")
        return self


class DalleConfig(_Common):
    ARCHITECTURE = (
        *("n_embd", "n_layers", "n_heads", "text_seq_len", "text_vocab_size", "image_vocab_size", "image_grid"),
        *("attention", "conv_kernel", "qk_norm"),
    )

    model_type: Literal["dalle"] = "dalle"
    vae_model: Text
    vae_checkpoint_path: Text | None = None
    tokenizer: Text | None = None
    token_cache: Text | None = None
    crops_per_image: Annotated[Size, Field(le=64)] = 1
    sample_prompts: list[str] = []

    n_embd: Annotated[Size, Field(le=2**16)]
    n_layers: Annotated[Size, Field(le=512)]
    n_heads: Size
    text_seq_len: Size = 64
    # 0: taken from the dataset and the VAE.
    text_vocab_size: Count = 0
    image_vocab_size: Count = 0
    image_grid: Count = 0
    attention: Annotated[list[AttentionKind], Field(min_length=1)] = ["dense"]
    conv_kernel: Size = 11
    qk_norm: bool = False

    z_loss: Weight = 0.0
    caption_dropout: Rate = 0.1
    embed_dropout: Rate = 0.0
    attention_dropout: Rate = 0.0
    residual_dropout: Rate = 0.0

    @field_validator("attention", mode="before")
    @classmethod
    def _named_pattern(cls, value: Any, info: Any) -> Any:
        if value == "paper":
            layers = info.data.get("n_layers", 1)
            return ["column" if layer % 4 == 2 else "row" for layer in range(1, layers)] + ["conv"]
        return [value] if isinstance(value, str) else value

    @property
    def attention_kinds(self) -> list[AttentionKind]:
        """One for each layer: a shorter list repeats."""
        return [self.attention[layer % len(self.attention)] for layer in range(self.n_layers)]

    @property
    def sequence_length(self) -> int:
        return self.text_seq_len + self.image_grid**2

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.n_embd % self.n_heads:
            raise ValueError(f"n_embd ({self.n_embd}) must be a multiple of n_heads ({self.n_heads}). Change either.")
        if self.sequence_length > MAX_SEQUENCE:
            raise ValueError(
                f"text_seq_len and the VAE's grid make {self.sequence_length:,} tokens; the limit is {MAX_SEQUENCE:,}. "
                "Use a shorter text, smaller images or a VAE that shrinks them more."
            )
        if len(self.attention) > self.n_layers:
            raise ValueError(f"attention lists {len(self.attention)} layers, but n_layers is {self.n_layers}.")
        if self.conv_kernel % 2 == 0:
            raise ValueError(f"conv_kernel must be odd, such as {self.conv_kernel + 1}.")
        if self.dataset.random_flip:
            raise ValueError("dataset.random_flip is for the VAE: a flip makes captions with left or right wrong.")
        if (self.crops_per_image > 1) != (self.dataset.random_crop < 1):
            raise ValueError(
                "The transformer's crops are drawn once, into the token cache: set both crops_per_image (above 1) "
                "and dataset.random_crop (below 1), or neither."
            )
        return self


Config = VaeConfig | DalleConfig
