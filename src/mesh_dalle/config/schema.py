"""Each model's own config keys. `make docs` puts the comment of each into the reference."""

import itertools
import math
import operator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator
from typing_extensions import Self

from mesh_dalle.config.common_keys import CommonKeys, Count, Positive, Rate, Size, Strict, Text, Weight
from mesh_dalle.config.extent import Extent, SidesOr0, Spelt
from mesh_dalle.config.vocabularies import fsq_levels, levels_of_parts

AttentionKind = Literal["dense", "row", "column", "conv"]

MAX_SEQUENCE = 32768
NAMES_OR_PATHS = ("tokenizer", "text_encoder", "perceptual_model")  # keys that name a Hub model or a folder
NO_PATH = "(none)"  # in an export, for each path that a config requires
# What a published model's config has in place of anything about its maker.
IMPERSONAL: dict[str, Any] = {
    **dict.fromkeys(["model_path", "dataset.train_path", "vae_model"], NO_PATH),
    **dict.fromkeys(["dataset.eval_path", "vae_checkpoint_path", "token_cache"]),
    "dataset.mix": {},
    "description": "",
    "sample_prompts": [],
}


class TextEncoderShape(Strict):
    width: Size
    layers: Size
    heads: Size
    head_size: Size
    hidden: Size
    gated: bool
    vocabulary: Size
    buckets: Annotated[Size, Field(ge=4)]  # of relative positions
    farthest: Size  # the distance at which the last bucket starts


class VqganShape(Strict):
    latent_channels: Size
    code_channels: Size
    norm_groups: Size
    attention: bool
    signed: bool  # whether its pixels run from -1, or from 0
    attending: list[str] = Field([], exclude_if=operator.not_)  # the levels that have attention, by their makers' names
    spatial_norm: bool = Field(False, exclude_if=operator.not_)  # whether the codes scale and shift the decoder's norms


def _usage_weight(keys: dict[str, Any]) -> float:
    """Straight-through gradients pull harder towards a few codes, and squared error is the smallest loss."""
    if keys["quantizer"] == "fsq":
        return 0.0
    soft, hard = {"mse": (0.002, 0.02), "l1": (0.02, 0.2), "logit_laplace": (0.1, 1.0)}[keys["reconstruction_loss"]]
    return hard if keys["train_gumbel_hard"] else soft


class VaeConfig(CommonKeys):
    ARCHITECTURE = (
        *("n_channels", "num_tokens", "convblocks", "stack_factor", "block_type", "reconstruction_loss"),
        *("quantizer", "vqgan"),
    )
    METRICS = dict.fromkeys(["loss", "reconstruction_loss", "kl"], False) | dict.fromkeys(
        ["psnr_db", "codes_used", "perplexity"], True
    )
    MEASURED_WITH = ("dataset.image_size", "eval_gumbel_hard", "kl_weight", "kl_anneal_steps", "usage_weight")

    model_type: Literal["vae"] = "vae"  # The kind of model (default: decided by the other keys).
    num_tokens: Annotated[Size, Field(ge=2, le=2**18)]  # The number of codes in the codebook.
    # Groups of `[layers, channels]` or `[layers, channels, stride]`. A group's first layer shrinks each side by the
    # stride, which is 2 unless it is given. Its other layers are residual blocks.
    convblocks: Annotated[list[Annotated[list[Size], Field(min_length=2, max_length=3)]], Field(min_length=1)]
    stack_factor: Size = 1  # Stacks squares of this many pixels a side into channels, before the first layer.
    block_type: Literal["residual", "bottleneck"] = "residual"  # `bottleneck` is the DALL-E paper's network.
    # Squared error; absolute error, which gives cleaner flat areas and backgrounds; or the DALL-E paper's loss.
    reconstruction_loss: Literal["mse", "l1", "logit_laplace"] = "mse"
    quantizer: Literal["gumbel", "fsq"] = "gumbel"  # `fsq` rounds a few channels, and so has no codebook to learn.
    vqgan: VqganShape | None = None  # Filled in by `import-vae`: the sizes of an imported VQGAN.

    perceptual_weight: Weight = 0.0  # The weight of the perceptual loss. 0 leaves it out.
    perceptual_model: Text = "timm/resnet18.a1_in1k"  # One of timm's ResNet-18s, by Hugging Face name or folder.
    discriminator_weight: Weight = 0.0  # The discriminator's gradient, as a multiple of the other losses'.
    # The step at which the VAE and the discriminator start to compete (default: a quarter of the run).
    discriminator_start: Count = Field(default_factory=lambda keys: keys.get("train_steps", 1) // 4)
    discriminator_channels: Size = 64  # The width of the discriminator's first layer, which doubles twice.

    temp_start: Positive = 1.0  # The Gumbel-softmax temperature at the first step.
    temp: Positive = 1 / 16  # The temperature at the end of its schedule.
    # The steps over which the temperature falls (default: `train_steps`).
    temp_anneal_steps: Count = Field(default_factory=lambda keys: keys.get("train_steps", 1))
    temp_schedule: Literal["cosine", "linear"] = "cosine"  # How the temperature falls.
    train_gumbel_hard: bool = False  # Trains on one-hot codes, with a straight-through gradient.
    eval_gumbel_hard: bool = True  # Uses one-hot codes for the loss of an evaluation.
    kl_weight: Weight = 0.0  # The weight of each cell's KL divergence from the uniform prior.
    kl_anneal_steps: Count = 0  # The steps over which `kl_weight` rises from 0, along a cosine.
    # The weight of a loss that keeps the codebook in use (default: 0.002, or 0.02 with `l1` and 0.1 with
    # `logit_laplace`; ten times that with `train_gumbel_hard`; and 0 with `fsq`).
    usage_weight: Weight = Field(default_factory=_usage_weight)

    @field_validator("convblocks")
    @classmethod
    def _with_strides(cls, groups: list[list[int]]) -> list[list[int]]:
        return [[*group, 2][:3] for group in groups]

    @property
    def training_state(self) -> dict[str, Any]:
        return super().training_state | {
            "perceptual_weight above 0": self.perceptual_weight > 0,
            "discriminator_weight above 0": self.discriminator_weight > 0,
            "perceptual_model": self.perceptual_weight and self.perceptual_model,
            "discriminator_channels": self.discriminator_weight and self.discriminator_channels,
        }

    @property
    def downsampling(self) -> int:
        """Pixels along one side of a cell of the grid."""
        return self.stack_factor * math.prod(stride for _, _, stride in self.convblocks)

    @property
    def fsq_levels(self) -> list[int]:
        return fsq_levels(self.num_tokens)

    @property
    def code_width(self) -> int:
        """Of the vector that the decoder is given for a code."""
        return self.convblocks[-1][1] if self.block_type == "residual" else 128

    @property
    def latent_channels(self) -> int:
        return len(self.fsq_levels) if self.quantizer == "fsq" else self.num_tokens

    @property
    def grid(self) -> Extent:
        return self.dataset.size.shrunk(self.downsampling)

    @property
    def image_grid(self) -> Spelt:
        return self.grid.spelt

    @property
    def sequence_length(self) -> int:
        return self.grid.area

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if (whole := self.grid.enlarged(self.downsampling)) != self.dataset.size:
            raise ValueError(
                f"dataset.image_size is {self.dataset.image_size}, but stack_factor and convblocks shrink each side "
                f"{self.downsampling} times. Use a multiple of {self.downsampling}, such as {whole.spelt}, or "
                "fewer groups."
            )
        if self.quantizer == "fsq" and not self.fsq_levels:
            near = (next(filter(fsq_levels, itertools.count(self.num_tokens, step))) for step in (-1, 1))
            wanted = "a product of levels from 5 to 8, or a power of two"
            raise ValueError(f"With quantizer fsq, num_tokens must be {wanted}, such as {' or '.join(map(str, near))}.")
        if self.quantizer == "fsq" and (self.usage_weight or self.kl_weight or self.keep_best == "kl" or self.vqgan):
            raise ValueError(
                "usage_weight, kl_weight, vqgan and a keep_best of kl need a codebook, and fsq has none. "
                "Remove them, or set quantizer to gumbel."
            )
        if self.block_type == "bottleneck" and any(n < 2 or width % 4 for n, width, _ in self.convblocks):
            raise ValueError("convblocks: bottleneck groups need 2 or more layers, and channels in multiples of 4.")
        return self


class DalleConfig(CommonKeys):
    ARCHITECTURE = (
        *("n_embd", "n_layers", "n_heads", "text_seq_len", "text_vocab_size", "image_vocab_size", "image_grid"),
        *("attention", "conv_kernel", "qk_norm", "positions", "factor_tokens", "text_encoder", "text_encoder_shape"),
    )
    METRICS = dict.fromkeys(["loss", "image_loss", "text_loss"], False)
    MEASURED_WITH = ("z_loss",)
    PATHS = (*CommonKeys.PATHS, "vae_checkpoint_path", "token_cache")

    model_type: Literal["dalle"] = "dalle"  # The kind of model (default: decided by the other keys).
    vae_model: Text  # A VAE's run or export, or a VAE's config, which stands for that config's `model_path`.
    vae_checkpoint_path: Text | None = None  # Overrides where the VAE is, with a folder or one checkpoint.
    tokenizer: Text | None = None  # For records with no manifest, in place of `gpt2`. Otherwise it is only checked.
    token_cache: Text | None = None  # The folder for the encoded images. Without it, the dataset's folder is used.
    crops_per_image: Annotated[Size, Field(le=64)] = 1  # How many crops of each image are encoded.
    sample_prompts: list[str] = Field([])  # Prompts to draw at each evaluation, in place of the split's first captions.

    n_embd: Annotated[Size, Field(le=2**16)]  # The width. The feed-forward layers are four times as wide.
    n_layers: Annotated[Size, Field(le=512)]  # The number of blocks.
    n_heads: Size  # The number of attention heads, which must divide `n_embd`.
    text_seq_len: Size = 64  # The most tokens in a caption. Longer captions are cut, and counted in a warning.
    text_vocab_size: Count = 0  # 0 takes the tokenizer's size, with its padding token. Another value is checked.
    image_vocab_size: Count = 0  # 0 takes the VAE's `num_tokens`. Another value is checked against it.
    image_grid: SidesOr0 = 0  # The grid of image tokens: a side, or `WxH`. 0 takes the VAE's. Another value is checked.
    # One kind of attention, a list of kinds that repeats over the layers, or `paper` for the DALL-E paper's pattern.
    attention: list[AttentionKind] = Field(["dense"], min_length=1)
    conv_kernel: Size = 11  # The side of the window of `conv` attention. It must be odd.
    qk_norm: bool = False  # Normalises the queries and keys, for stability.
    # Trains dense attention with a TPU's or GPU's fused kernel, if the XLA engine finds that it works there.
    fused_attention: bool = True
    # `rotary` also turns the queries and keys, by a cell's row and column and by a word's place in the text.
    positions: Literal["learned", "rotary"] = "learned"
    # Reads and predicts each of FSQ's tokens in two parts, so that a large codebook costs no more than a small one. It
    # is always on with over 131,072 codes.
    factor_tokens: bool = False
    text_encoder: Text | None = None  # A T5 or Flan-T5 that reads the captions, by Hugging Face name or folder.
    text_encoder_shape: TextEncoderShape | None = None  # Filled in by the trainer from the encoder's files.

    z_loss: Weight = 0.0  # The weight of the squared log partition function, for stability. 0.0001 is usual.
    caption_dropout: Rate = 0.1  # The share of captions that are blanked. Guidance and best-of need some.
    caption_noise: Annotated[float, Field(ge=0, le=1)] = 0.0  # The share of captions that get random tokens added.
    token_noise: Annotated[float, Field(ge=0, le=1)] = 0.0  # The most of an image's tokens to read as random codes.
    # The share of examples that learn to inpaint, by drawing a rectangle of their tokens after all the others.
    infill: Annotated[float, Field(ge=0, le=1)] = Field(0.0, exclude_if=operator.not_)
    embed_dropout: Rate = 0.0  # The dropout rate of the embeddings.
    attention_dropout: Rate = 0.0  # The dropout rate of the attention weights.
    residual_dropout: Rate = 0.0  # The dropout rate of what each layer adds to the residual stream.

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
    def architecture(self) -> dict[str, Any]:
        return super().architecture | {"attention": self.attention_kinds}

    @property
    def data_paths(self) -> dict[str, str | None]:
        return super().data_paths | {"token_cache": self.token_cache}

    @property
    def token_parts(self) -> list[int]:
        """The sizes of the parts that an image token is predicted in: its low digits, then its high ones."""
        codes = self.image_vocab_size
        return list(map(math.prod, levels_of_parts(codes))) if self.factor_tokens and codes else [codes]

    def predicted_text_positions(self, longest_caption: int | None) -> int:
        return min(self.text_seq_len, longest_caption or self.text_seq_len)

    @property
    def grid(self) -> Extent:
        return Extent.of(self.image_grid)

    @property
    def sequence_length(self) -> int:
        return self.text_seq_len + self.grid.area

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.n_embd % self.n_heads:
            raise ValueError(f"n_embd ({self.n_embd}) must be a multiple of n_heads ({self.n_heads}). Change either.")
        if self.positions == "rotary" and self.n_embd % (8 * self.n_heads):
            raise ValueError(f"With rotary positions, n_embd must be a multiple of 8 x n_heads ({8 * self.n_heads}).")
        if self.factor_tokens and 1 in self.token_parts:
            raise ValueError(f"The VAE's {self.image_vocab_size} codes have no digits to part. Remove factor_tokens.")
        if self.sequence_length > MAX_SEQUENCE:
            raise ValueError(
                f"text_seq_len and the VAE's grid make {self.sequence_length:,} tokens; the limit is {MAX_SEQUENCE:,}. "
                "Use a shorter text, smaller images or a VAE that shrinks them more."
            )
        if len(self.attention) > self.n_layers:
            raise ValueError(f"attention lists {len(self.attention)} layers, but n_layers is {self.n_layers}.")
        if self.infill and set(self.attention) != {"dense"}:
            raise ValueError("infill reorders the tokens, which only dense attention can follow. Set infill to 0.")
        if self.text_encoder_shape and not self.text_encoder:
            raise ValueError("text_encoder_shape goes with text_encoder. Set both to null, or name the encoder.")
        if self.text_encoder and self.keep_best == "text_loss":
            raise ValueError("A model with a text_encoder predicts no text. Set keep_best to image_loss.")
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
