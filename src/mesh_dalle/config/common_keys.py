"""The config keys that both models have. `make docs` puts the comment of each into the reference."""

import math
import operator
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from typing_extensions import Self

from mesh_dalle.config.extent import Extent, SidesOr0


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # JSON reads 1e5 as a float


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


# Steps and element indices are 32-bit integers on a TPU.
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_whole)]
Size = Annotated[Count, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]

MAX_MIXED = 32  # datasets, each of which shuffles a window of its own in memory


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, protected_namespaces=())


class DatasetConfig(Strict):
    train_path: Text  # The training data: a dataset's folder, or a glob of TFRecords or image files.
    # More training data, as `{"PATH": WEIGHT}`. Examples come from each in proportion to its weight, and
    # `train_path` has a weight of 1.
    mix: dict[Text, Annotated[float, Field(ge=1e-3, le=1e3)]] = Field(
        {}, max_length=MAX_MIXED, exclude_if=operator.not_
    )
    eval_path: Text | None = None  # Data to evaluate on. Without it, the training dataset's eval split is used.
    image_size: SidesOr0 = 0  # What the VAE sees: a square's side, or `WxH`, up to 4,096. 0 takes the dataset's.
    tfrecords: bool | None = None  # Whether a glob matches TFRecords. Without it, the files' names decide.
    random_crop: Annotated[float, Field(gt=0, le=1)] = 1.0  # Below 1, the least side of a random crop, as a share.
    random_flip: bool = False  # Mirrors half of the images. It is for a VAE only, since it makes captions wrong.

    @property
    def size(self) -> Extent:
        return Extent.of(self.image_size)

    @property
    def mixed_paths(self) -> dict[str, str | None]:
        """By the names that messages give them."""
        return {f"path {number} of dataset.mix": path for number, path in enumerate(self.mix, 1)}


class Rewarm(Strict):
    """Where the schedules stood when a run was resumed with others."""

    step: Count
    learning_rate: Weight
    temperature: Positive | None = None


class CommonKeys(Strict):
    # Keys that decide which weights exist and what they mean.
    ARCHITECTURE: ClassVar[tuple[str, ...]]
    # What an evaluation measures, and whether more of it is better.
    METRICS: ClassVar[dict[str, bool]]
    # Keys that a resume may change, and with them what an evaluation of the same weights finds.
    MEASURED_WITH: ClassVar[tuple[str, ...]]
    # Keys that are always paths, besides `model_path`.
    PATHS: ClassVar[tuple[str, ...]] = ("dataset.train_path", "dataset.eval_path", "init_from")

    description: str = ""  # Free text, for your own notes.
    model_path: Text  # The run's folder, which may be on `gs://`. It may not contain `*`, `?`, `[` or a backslash.
    dataset: DatasetConfig
    # 1 for grey, 3 for colour, or 4 with transparency. A transformer takes its VAE's (default: 4 if the dataset is
    # transparent, and otherwise 3).
    n_channels: Annotated[Size, Field(le=4)] = 3
    seed: Count = 0  # Decides the first weights, the order of the data and all noise.
    init_from: Text | None = None  # A run, export or checkpoint whose weights a new run starts from.

    train_steps: Size  # The step at which the run ends. Raise it to train further.
    train_batch_size: Size = 32  # The examples in a training step, over all devices together.
    # The examples in a batch of an evaluation, over all devices together (default: `train_batch_size`).
    eval_batch_size: Size = Field(default_factory=lambda keys: keys["train_batch_size"])
    predict_batch_size: Size = 16  # The most pictures that are drawn at once.
    iterations: Size = 100  # The steps between log lines, and in each loop of Estimator on a TPU.
    steps_per_checkpoint: Size = 1000  # The steps between checkpoints.
    max_checkpoints: Size = 5  # How many of the newest checkpoints are kept.
    # The steps between evaluations, each of which makes Estimator build the training step again (default: a tenth of
    # the run, rounded up to a checkpoint).
    steps_per_eval: Size = Field(
        default_factory=lambda keys: (
            keys["steps_per_checkpoint"] * math.ceil(keys.get("train_steps", 1) / 10 / keys["steps_per_checkpoint"])
        )
    )
    eval_steps: Count = 32  # The most batches in an evaluation during training. 0 turns its metrics off.
    predict_steps: Count = 1  # The batches of pictures for TensorBoard at each evaluation. 0 turns them off.
    keep_best: Text | None = None  # A metric, such as `psnr_db` or `image_loss`, whose best checkpoint is kept too.
    # The services that also get the config, the metrics and the pictures.
    trackers: Annotated[list[Literal["wandb", "mlflow"]], BeforeValidator(_one_or_more)] = []

    mesh_shape: str | None = None  # The grid of devices, such as `data:16,model:2`. Without it, one is chosen.
    layout: str | None = None  # Which axis splits what, such as `batch_dim:data`. Without it, one is chosen.
    bf_16: bool = False  # Computes activations in bfloat16. The weights and the optimizer's state stay float32.
    recompute_grad: bool = False  # Saves memory by running each block again in the backward pass.
    tokens_per_mb_per_replica: Size | None = None  # The most tokens in a microbatch on each device, to save memory.
    split_optimizer_state: bool = False  # Divides the optimizer's state among the devices that split the batch.
    # Divides the weights and their gradients among those devices too. Each is gathered where it is used.
    split_weights: bool = False

    # `adam` is AdamW with bias correction. `muon` orthogonalises the steps of the blocks' matrices, and leaves the
    # other weights to Adam.
    optimizer: Literal["adam", "muon", "adafactor"] = "adam"
    # The peak learning rate. Adafactor's is relative to each weight's size (default: 0.0005, or 0.01 for Adafactor).
    lr: Positive = Field(default_factory=lambda keys: 1e-2 if keys["optimizer"] == "adafactor" else 5e-4)
    # How the learning rate falls after the warm-up. `cooldown` holds it, and lets it fall linearly at the end.
    lr_decay: Literal["cosine", "linear", "cooldown", "none"] = "cosine"
    cooldown_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2  # The share of the steps that a cooldown takes.
    # The step at which the decay ends (default: `train_steps`).
    lr_decay_end: Size = Field(default_factory=lambda keys: keys.get("train_steps", 1))
    lr_final_fraction: Annotated[float, Field(ge=0, le=1)] = 0.1  # The share of `lr` at which the decay ends.
    # The steps over which the learning rate rises linearly (default: a twentieth of `lr_decay_end`, at most 5,000).
    warmup_steps: Count = Field(default_factory=lambda keys: min(5000, keys["lr_decay_end"] // 20))
    weight_decay: Weight = 0.0  # Decoupled weight decay. It is not applied to gains and biases.
    # The optimizer's momentum (default: 0.9, or 0 for Adafactor).
    beta_1: Rate = Field(default_factory=lambda keys: 0.0 if keys["optimizer"] == "adafactor" else 0.9)
    beta_2: Rate = 0.96  # The decay of Adam's second moment.
    epsilon: Positive = 1e-8  # What Adam adds to its denominator.
    epsilon_1: Positive = 1e-30  # What Adafactor adds to the squared gradients.
    epsilon_2: Positive = 1e-3  # The least size that Adafactor takes a weight to have.
    gradient_clipping: Weight | None = 1.0  # The largest global norm of the gradients. 0 or `null` turns it off.
    ema_decay: Rate = 0.0  # Above 0, keeps a moving average of the weights, which all but training then uses.
    # Filled in by the trainer: where the schedules stood when a resume changed them.
    rewarm: Rewarm | None = Field(None, exclude_if=lambda value: value is None)

    @field_validator("n_channels")
    @classmethod
    def _grey_or_colour(cls, channels: int) -> int:
        if channels == 2:
            raise ValueError("use 1 for grey, 3 for colour or 4 with transparency")
        return channels

    @model_validator(mode="after")
    def _keeps_a_measured_figure(self) -> Self:
        if self.keep_best and self.keep_best not in self.METRICS:
            raise ValueError(f"keep_best is {self.keep_best}, but training measures only {', '.join(self.METRICS)}.")
        if self.keep_best and not self.eval_steps:
            raise ValueError("keep_best needs evaluations. Set eval_steps above 0.")
        return self

    @model_validator(mode="after")
    def _does_not_split_adafactor(self) -> Self:
        if self.split_optimizer_state and self.optimizer == "adafactor":
            raise ValueError("split_optimizer_state is for Adam and Muon. Set it to false, or optimizer to adam.")
        return self

    @property
    def cooldown_start(self) -> int:
        """The steps that are done before a cooldown, or 0 if there is none."""
        return self.held_steps(self.lr_decay_end) if self.lr_decay == "cooldown" else 0

    def held_steps(self, steps: int) -> int:
        """Those before the cooldown, in a run of that many."""
        return int(round(steps * (1 - self.cooldown_fraction), 3))

    def to_json(self) -> dict[str, Any]:
        """An `n_channels` that was not typed is left for the dataset to decide."""
        return self.model_dump(mode="json", exclude={"n_channels"} - self.model_fields_set)

    def flat(self) -> dict[str, Any]:
        """The values by dotted key."""
        keys = self.to_json()
        return {f"dataset.{name}": value for name, value in keys.pop("dataset").items()} | keys

    def values_of(self, keys: Iterable[str]) -> dict[str, Any]:
        """Of those dotted keys that this kind of model has."""
        values = self.flat()
        return {key: values[key] for key in keys if key in values}

    @property
    def architecture(self) -> dict[str, Any]:
        return self.values_of(("model_type", *self.ARCHITECTURE))

    @property
    def training_state(self) -> dict[str, Any]:
        """What decides which variables a checkpoint holds besides the model's weights."""
        momentum = self.optimizer != "adafactor" or self.beta_1 > 0
        return {"optimizer": self.optimizer, "beta_1 above 0": momentum, "ema_decay above 0": self.ema_decay > 0}

    @property
    def data_paths(self) -> dict[str, str | None]:
        """What the input pipeline reads."""
        return {"dataset.train_path": self.dataset.train_path, "dataset.eval_path": self.dataset.eval_path}

    def settings(self) -> dict[str, Any]:
        """`flat`, without where the run is. Its VAE is known by its fingerprint, wherever that is."""
        places = ("model_path", "vae_model", "vae_checkpoint_path")
        return {key: value for key, value in self.flat().items() if key not in places}

    @property
    def derived_keys(self) -> list[str]:
        """Those that were left out, and follow other keys."""
        fields = type(self).model_fields
        return [key for key, field in fields.items() if field.default_factory and key not in self.model_fields_set]

    @property
    def keys_at_derived_values(self) -> list[str]:
        """The best guess at `derived_keys`, for a config that was stored with every key."""
        fields, values = type(self).model_fields, self.to_json()
        derived = (key for key, field in fields.items() if field.default_factory)
        defaults = {key: fields[key].get_default(call_default_factory=True, validated_data=values) for key in derived}
        return [key for key, default in defaults.items() if default == values[key]]
