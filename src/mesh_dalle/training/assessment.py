"""How a model is doing on a split: its figures, and a sheet of its pictures."""

import math
from abc import ABC, abstractmethod
from contextlib import closing
from functools import partial

import numpy as np

from mesh_dalle.config.sampling import Sampling
from mesh_dalle.config.schema import Config, DalleConfig
from mesh_dalle.datasets import damage, input_fns
from mesh_dalle.datasets.prompts import sampler_features
from mesh_dalle.datasets.sheets import MAX_SHEET_PICTURES, contact_sheet, paired_sheet
from mesh_dalle.datasets.splits import SplitFiles
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.engines import host
from mesh_dalle.engines.interface import Arrays, Engine, Progress, Runner
from mesh_dalle.runs.stored_model import StoredModel, StoredVae
from mesh_dalle.runtime.console import warn
from mesh_dalle.steps import metrics


def vae_runner(model: StoredModel, engine: Engine, batch_size: int | None = None) -> Runner:
    engine, settings = engine.alone(), {"predict_batch_size": batch_size} if batch_size else {}
    return engine.runner(engine.job_for_stored(model.vae.config, settings), model.vae.checkpoint)


def batch_count(config: Config, split: SplitFiles, most: int | None) -> int:
    return min(math.ceil(split.records / config.eval_batch_size), most or 2**31)


def measure(runner: Runner, split: SplitFiles, count: int, advance: Progress = lambda _: None) -> metrics.Metrics:
    """On the first `count` batches."""
    config = runner.job.config
    size = config.eval_batch_size
    batches = partial(input_fns.evaluation_batches, config, split, size, runner.job.own_rows(size))
    sums = runner.evaluate(batches, count, advance)
    return metrics.from_sums(sums) | {"examples": int(sums["examples"].item())}


def _sheet_size(config: Config) -> int:
    return min(max(1, config.predict_steps) * config.predict_batch_size, MAX_SHEET_PICTURES)


def examples_read(config: Config, batches: int, *, sheet: bool) -> int:
    """From the start of a split, by an evaluation."""
    return max(batches * config.eval_batch_size, _sheet_size(config) * sheet)


def first_examples(config: Config, split: SplitFiles, count: int) -> Arrays:
    batches = partial(input_fns.evaluation_batches, config, split, min(count, split.records))
    with damage.named(lambda: (file.path for file in split.files)), closing(host.read(batches)) as read:
        return next(read)


class Sheets(ABC):
    """Draws the same examples at each evaluation."""

    name: str

    @abstractmethod
    def draw(self, runner: Runner) -> np.ndarray: ...

    def close(self) -> None:  # noqa: B027
        pass


class Reconstructions(Sheets):
    name = "reconstructions"

    def __init__(self, split: SplitFiles) -> None:
        self._split = split

    def draw(self, runner: Runner) -> np.ndarray:
        real = first_examples(runner.job.config, self._split, _sheet_size(runner.job.config))["image"]
        return paired_sheet(real, runner.reconstruct(real), ["from codes"] * len(real))


class Samples(Sheets):
    """The VAE is loaded once, for all the sheets."""

    name = "samples"

    def __init__(
        self,
        config: DalleConfig,
        tokenizer: Tokenizer,
        vae: StoredVae,
        engine: Engine,
        split: SplitFiles,
        images: SplitFiles,
    ) -> None:
        self._config, self._tokenizer, self._split, self._images = config, tokenizer, split, images
        self._vae = vae_runner(vae, engine)

    def draw(self, runner: Runner) -> np.ndarray:
        config, tokenizer = self._config, self._tokenizer
        prompts, real = config.sample_prompts[:MAX_SHEET_PICTURES], None
        if not prompts:
            texts = first_examples(config, self._split, _sheet_size(config))["text"]
            prompts, real = [tokenizer.decode(ids) for ids in texts], self._real_images(len(texts))
        tokens = runner.predict("sample", sampler_features(config, tokenizer, prompts, Sampling()))["tokens"]
        made = self._vae.decode(tokens.reshape(-1, *config.grid))
        return contact_sheet(list(made), prompts) if real is None else paired_sheet(real, made, prompts)

    def _real_images(self, count: int) -> np.ndarray | None:
        try:
            return first_examples(self._vae.job.config, self._images, count)["image"]
        except damage.DamagedShard as shard:  # a transformer reads only its tokens, so this must not stop it
            warn(f"the sheet lacks the real images. {shard}")
            return None

    def close(self) -> None:
        self._vae.close()
