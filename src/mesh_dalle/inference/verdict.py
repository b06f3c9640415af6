"""What a model's pictures are worth, in plain words. It compares pixels, and so needs no pretrained judge."""

from collections.abc import Iterable
from contextlib import closing
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from mesh_dalle.config.extent import Extent
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.datasets.examples import Example, examples_of
from mesh_dalle.datasets.pixels import in_colour, premultiplied, resized
from mesh_dalle.datasets.prompts import features_of_ids
from mesh_dalle.datasets.sheets import paired_sheet
from mesh_dalle.datasets.splits import SplitFiles
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.engines.interface import Engine
from mesh_dalle.inference import distances
from mesh_dalle.runs.stored_model import StoredDalle, StoredModel
from mesh_dalle.training import assessment

GUIDANCE = 2
ON_A_SHEET, JUDGED = 24, 64
POOR, SOFT, SHARP = 20, 24, 29  # dB
_SEARCHED, _PART, _THUMBNAIL = 60_000, 2000, Extent(32, 32)
_COPY = 1 / 3  # of the distance between neighbouring training pictures


class Rebuilt(NamedTuple):
    """Pictures, and what a VAE makes of them."""

    real: np.ndarray
    made: np.ndarray

    @classmethod
    def of(cls, model: StoredModel, engine: Engine, split: SplitFiles) -> "Rebuilt":
        real = assessment.first_examples(model.vae.config, split, 4 * JUDGED)["image"]
        with closing(assessment.vae_runner(model, engine)) as vae:
            return cls(real, vae.reconstruct(real))

    @property
    def psnr(self) -> np.ndarray:
        """Of each, in dB."""
        errors = np.square(premultiplied(self.real) - premultiplied(self.made)).mean((1, 2, 3))
        return 10 * np.log10(255**2 / np.maximum(errors, 0.1))

    def sheet(self, *, worst_first: bool = False) -> np.ndarray:
        rows = (np.argsort(self.psnr) if worst_first else np.arange(len(self.real)))[:ON_A_SHEET]
        return paired_sheet(self.real[rows], self.made[rows], [f"{psnr:.0f} dB" for psnr in self.psnr[rows]])


class Drawings(NamedTuple):
    """Training examples with different captions, as far as there are any, and a sample for each."""

    split: SplitFiles
    examples: list[Example]
    made: np.ndarray

    @classmethod
    def of(cls, model: StoredDalle, engine: Engine, splits: list[SplitFiles], count: int) -> list["Drawings"]:
        firsts = [{x.caption: x for x in islice(examples_of(split), 8 * count)}.values() for split in splits]
        chosen, grid = [list(islice(cycle(each), count)) for each in firsts], model.config.grid
        features = features_of_ids(
            model.config, [x.caption for each in chosen for x in each], Sampling(guidance=GUIDANCE)
        )
        job = engine.job_for_stored(model.config, {"predict_batch_size": JUDGED})
        with (
            closing(engine.runner(job, model.checkpoint)) as runner,
            closing(assessment.vae_runner(model, engine)) as vae,
        ):
            made = vae.decode(runner.predict("sample_in_two_passes", features)["tokens"].reshape(-1, *grid))
        return [cls(*each) for each in zip(splits, chosen, np.split(made, len(splits)), strict=True)]

    def sheet(self, tokenizer: Tokenizer) -> np.ndarray:
        shown = self.examples[:ON_A_SHEET]
        real = [resized(example.pixels(), Extent(*self.made.shape[1:3])) for example in shown]
        return paired_sheet(real, self.made[:ON_A_SHEET], [tokenizer.decode(example.caption) for example in shown])


def _thumbnails(pictures: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([resized(in_colour(x), _THUMBNAIL).ravel() for x in pictures], np.float32)


class Likeness(NamedTuple):
    matched: float  # the share of samples that are nearer to a picture of their caption than to those of 99 others
    chance: float
    copies: float

    @classmethod
    def of(cls, drawings: Drawings) -> "Likeness":
        count, numbers = len(drawings.made), dict[tuple[int, ...], int]()
        ours = _thumbnails([*drawings.made, *(x.pixels() for x in drawings.examples)])
        searched = islice(examples_of(drawings.split), _SEARCHED)
        parts, captions = [], []
        while part := list(islice(searched, _PART)):
            theirs = _thumbnails(x.pixels() for x in part)
            squares = np.square(ours).sum(1) - 2 * theirs @ ours.T + np.square(theirs).sum(1)[:, None]
            parts.append(np.sqrt(squares.clip(0) / ours.shape[1]))
            captions += [numbers.setdefault(x.caption, len(numbers)) for x in part]
        to_samples, to_real = np.split(np.concatenate(parts), 2, 1)  # each is [training pictures, count]
        np.minimum.at(by_caption := np.full([len(numbers), count], np.inf, np.float32), captions, to_samples)
        own = by_caption[[numbers[x.caption] for x in drawings.examples], range(count)]
        between_neighbours = np.median(np.where(to_real > 1, to_real, 255).min(0))  # each is itself among them
        return cls(
            distances.share_matched((by_caption < own).sum(0), len(numbers)),
            distances.chance_match(len(numbers)),
            float(np.mean(to_samples.min(0) < _COPY * between_neighbours)),
        )

    @property
    def follows(self) -> bool:
        return self.matched >= 0.75


def _remedy(psnr: float, likeness: Likeness, epochs: float, more_time: str, better_vae: str) -> str:
    if not likeness.follows and epochs < 100:
        return f"more time. {more_time}"
    if not likeness.follows:
        return "more pictures that are alike, with plain captions that share their words."
    if psnr < SOFT:
        return f"a better VAE. {better_vae}"
    if likeness.copies > 0.5:
        return "more pictures. It takes some thousands, whose captions share their words, to draw new ones."
    return f"more time. {more_time}"


def in_words(rebuilt: Rebuilt, split_name: str, likeness: Likeness, epochs: float, *remedies: str) -> list[str]:
    """`remedies` say how to get more time, and a better VAE."""
    psnr, matched = float(np.median(rebuilt.psnr)), likeness.matched
    sharpness = "sharp" if psnr >= SHARP else "a little soft" if psnr >= SOFT else "blurred" if psnr >= POOR else "poor"
    seen = "held-out" if split_name == "eval" else "training"
    degree = "follow" if likeness.follows else "partly follow" if matched > 0.15 + likeness.chance else "do not follow"
    following = f"Samples {degree} their captions: {matched:.0%} look most like a picture of their own caption"
    originality = "mostly copies" if likeness.copies > 0.5 else "sometimes copies" if likeness.copies > 0.1 else "new"
    return [
        f"Reconstructions are {sharpness}: the median {seen} picture has {psnr:.1f} dB. No sample can be sharper.",
        f"{following}, where chance gives {likeness.chance:.0%}."
        if likeness.chance < 1
        else "There is only one caption.",
        f"Samples are {originality}: {likeness.copies:.0%} are nearly the same as a training picture.",
        f"What would help most: {_remedy(psnr, likeness, epochs, *remedies)}",
    ]
