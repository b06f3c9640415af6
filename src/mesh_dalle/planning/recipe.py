"""Chooses both models' configs, from the data and from the arithmetic that the time allows.

The rules pass through three tuned points: the demo's configs, the small ones, and the Fashion-MNIST benchmark's.
"""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mesh_dalle.config.extent import Extent, Spelt
from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.loading import parse_config
from mesh_dalle.config.schema import Config, DalleConfig
from mesh_dalle.config.sizes import parameters
from mesh_dalle.datasets.examples import examples_of
from mesh_dalle.datasets.pixels import resized
from mesh_dalle.datasets.splits import SplitFiles

Keys = dict[str, Any]

FEWEST_STEPS = {"vae": 800, "dalle": 700, "fine-tuning": 100}  # below which no picture is recognisable
BY_HEART = 1000  # pictures, below which a model cannot learn to draw new ones, and so learns these
_ENOUGH_STEPS = 6000  # a larger model is taken only if it gets these
_CODES = 8**6
_INFILL = 0.25
_EPOCHS_FOR_TWO_ORDERS = 400  # to learn pictures by heart backwards too. With fewer, `infill` costs recall.
_LOOKED_AT = 2000  # examples
_SIZES = (32, 48, 64, 96, 128, 192, 256)
_VAES = ((2, 96, 32), (3, 128, 32), (4, 192, 64), (5, 256, 64), (6, 384, 128))  # layers, channels and batch
# Width, layers and batch. Pictures of the nth size wait for the (n + 1)th of these.
_DALLES = (
    *((128, 3, 32), (128, 4, 32), (128, 5, 32), (192, 6, 32), (256, 8, 64)),
    *((384, 10, 64), (512, 12, 128), (768, 16, 128), (1024, 20, 256)),
)
_SCHEDULE = {
    "optimizer": "muon",
    "lr_decay": "cooldown",
    "lr_final_fraction": 0.02,
    "eval_steps": 0,
    "predict_steps": 0,
}
_KEPT_FROM_A_BASE = ("caption_dropout", "caption_noise", "token_noise", "infill", "z_loss")


class DataFacts(NamedTuple):
    pictures: int
    image_size: Spelt
    channels: int = 3
    caption_length: int = 8  # in tokens, of all but the longest hundredth
    vocabulary: int = 2000

    @classmethod
    def of(cls, split: SplitFiles, image_size: Spelt) -> "DataFacts":
        assert split.manifest and split.manifest.tokenizer
        examples = list(islice(examples_of(split), _LOOKED_AT))
        is_grey = not any(
            np.ptp(resized(example.pixels()[..., :3], Extent(16, 16)), axis=2).max() > 2 for example in examples
        )
        length = math.ceil(np.percentile([len(example.caption) for example in examples], 99))
        channels = 4 if split.manifest.transparent else 1 if is_grey else 3
        return cls(split.records, image_size, channels, length, split.manifest.tokenizer.vocab_size)

    @property
    def vae_share(self) -> float:
        """Of the training time. Samples that are learnt by heart are as sharp as the VAE."""
        return 0.36 if self.pictures < BY_HEART else 0.22


def cell_of(image_size: Spelt) -> int:
    """The pixels along one side of a token."""
    size = Extent.of(image_size)
    return math.gcd(*size, 4 if size.area <= 64**2 else 8 if size.area <= 256**2 else 16)


def sized(keys: Keys, data: DataFacts) -> Config:
    """A config whose cost can be counted, without the files that would tell its sizes."""
    filler = {"model_path": "-", "train_steps": 1, "dataset": {"train_path": "-", "image_size": data.image_size}}
    if keys["model_type"] == "dalle":
        grid, words = Extent.of(data.image_size).shrunk(cell_of(data.image_size)).spelt, data.vocabulary
        filler |= {"vae_model": "-", "image_grid": grid, "text_vocab_size": words}
        filler |= {"image_vocab_size": _CODES, "factor_tokens": True}
    return parse_config(filler | keys, "the chosen config")


def _steps(keys: Keys, data: DataFacts, flops: float) -> int:
    return min(10**9, max(1, int(flops / model_flops(sized(keys, data)))))


def _largest(choices: Sequence[Keys], is_affordable: Callable[[Keys], bool]) -> Keys:
    return next((keys for keys in reversed(choices) if is_affordable(keys)), choices[0])


def _batch(wanted: int, devices: int) -> int:
    return devices * max(math.ceil(wanted / devices), 8)


def _transformers(data: DataFacts, devices: int) -> list[Keys]:
    common = {
        "model_type": "dalle",
        "positions": "rotary",
        "infill": _INFILL,
        "text_seq_len": _text_length(data, noisy=True),
    }
    return [
        common
        | {"n_embd": width, "n_layers": layers, "n_heads": max(4, width // 64) if width != 192 else 6}
        | {"train_batch_size": _batch(batch, devices)}
        | ({"qk_norm": True} if width > 256 else {})
        for width, layers, batch in _DALLES
    ]


def _text_length(data: DataFacts, *, noisy: bool) -> int:
    """Caption noise needs room for the tokens that it adds."""
    return min(256, 8 * math.ceil((data.caption_length + 6 * noisy) / 8))


def image_size(pictures: int, side: int, flops: float, devices: int) -> int:
    """As large as the arithmetic allows, and no larger than the sources, whose shorter `side` is given."""

    def is_affordable(number: int) -> bool:
        data = DataFacts(pictures, _SIZES[number])
        return _steps(_transformers(data, devices)[number + 1], data, flops * (1 - data.vae_share)) >= _ENOUGH_STEPS

    size = _SIZES[max(filter(is_affordable, range(len(_SIZES))), default=0)]
    unit = 4 if side <= 64 else 8
    return min(size, max(16, side // unit * unit))


def vae(data: DataFacts, flops: float, devices: int) -> Keys:
    stack = min(4, cell := cell_of(data.image_size))
    common = {"model_type": "vae", "n_channels": data.channels, "quantizer": "fsq", "num_tokens": _CODES}
    common |= {"reconstruction_loss": "l1", "stack_factor": stack}
    choices = [
        common
        | {"convblocks": [[layers, channels, 1], *[[layers, channels, 2]] * int(math.log2(cell // stack))]}
        | {"train_batch_size": _batch(batch, devices)}
        for layers, channels, batch in _VAES
    ]
    keys = _largest(choices, lambda keys: _steps(keys, data, flops) >= 2 * _ENOUGH_STEPS)
    steps = _steps(keys, data, flops)
    return keys | _schedule(
        steps, (0.01 if data.pictures < BY_HEART else 0.008) * (96 / keys["convblocks"][0][1]) ** 0.5
    )


def _schedule(steps: int, rate: float) -> Keys:
    rate *= min(1, 8000 / steps) ** 0.25
    return _SCHEDULE | {"train_steps": steps, "lr": float(f"{rate:.2g}"), "warmup_steps": min(200, steps // 20)}


def dalle(data: DataFacts, flops: float, devices: int) -> Keys:
    def is_affordable(keys: Keys) -> bool:
        has_the_data = parameters(sized(keys, data)) <= max(2e6, 30 * data.pictures * sized(keys, data).sequence_length)
        return has_the_data and _steps(keys, data, flops) >= _ENOUGH_STEPS

    keys = _largest(_transformers(data, devices), is_affordable)
    epochs = _steps(keys, data, flops) * keys["train_batch_size"] / data.pictures
    if data.pictures < BY_HEART:
        rate = 0.012 * min(1, 2000 / _steps(keys, data, flops)) ** 0.25
        noise = {"caption_noise": 0.7, "weight_decay": 0.1}
        keys["cooldown_fraction"] = 0.75  # recall is exact only after many steps at a low rate
        if epochs < _EPOCHS_FOR_TWO_ORDERS:
            noise["infill"] = 0
    elif epochs > 10:  # enough to recall the pictures, and then to be lost at the first token that is new
        rate, noise = 0.005, {"caption_noise": 0.3, "token_noise": round(min(0.9, epochs / 50), 1), "weight_decay": 0.1}
    else:
        rate, noise = 0.006, {"text_seq_len": _text_length(data, noisy=False), "weight_decay": 0.03}
    return keys | noise | _schedule(_steps(keys | noise, data, flops), rate * (128 / keys["n_embd"]) ** 0.5)


def fine_tuned(base: DalleConfig, data: DataFacts, devices: int) -> Keys:
    """All but the steps. Only these keys are taken from a base, which may be a stranger's."""
    grown = ("text_vocab_size", "image_vocab_size", "image_grid", "text_encoder_shape")
    keys = base.values_of(["model_type", *(key for key in base.ARCHITECTURE if key not in grown), *_KEPT_FROM_A_BASE])
    keys["text_seq_len"] = max(base.text_seq_len, _text_length(data, noisy=False))
    return keys | {"train_batch_size": _batch(32, devices), "weight_decay": 0}  # which would wear away the old


def fine_tuning_schedule(base: DalleConfig, new_pictures: int, steps: int) -> Keys:
    """A few pictures are learnt at a low rate too, and less is forgotten."""
    return _schedule(steps, min(0.002, 0.003 / old_weight(new_pictures)) * (128 / base.n_embd) ** 0.5)


def old_weight(new_pictures: int) -> float:
    """Of all that a base knew, against 1 for the new pictures."""
    return round(min(5, max(1, 50 / new_pictures)), 2)
