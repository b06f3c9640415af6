"""`evaluate --quality`: a model's pictures beside real ones, as pretrained judges see them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mesh_dalle.config.quality import TRUSTED_SAMPLES, Quality
from mesh_dalle.config.schema import VaeConfig
from mesh_dalle.datasets import damage, input_fns
from mesh_dalle.datasets.pixels import in_colour
from mesh_dalle.datasets.splits import SplitFiles
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.engines import host
from mesh_dalle.engines.interface import Engine, Runner
from mesh_dalle.errors import UserError
from mesh_dalle.inference import distances, drawing
from mesh_dalle.inference.judges import FeatureJudge, PromptJudge
from mesh_dalle.runs.stored_model import StoredDalle, StoredModel
from mesh_dalle.runtime.console import progress, say, warn
from mesh_dalle.training import assessment

MAX_TRAINING_IMAGES = 200_000  # that are searched for copies
_THUMBNAIL = 32
_PART = 250  # pictures held at once

Row = dict[str, Any]


class Judges(NamedTuple):
    features: FeatureJudge
    prompts: PromptJudge | None = None


class _Seen(NamedTuple):
    """All that is kept of a set of pictures."""

    features: np.ndarray
    for_prompts: np.ndarray
    thumbnails: np.ndarray


def _thumbnails(images: np.ndarray) -> np.ndarray:
    images = in_colour(images) if images.shape[3] == 4 else images
    if max(images.shape[1:3]) > _THUMBNAIL:
        pictures = (Image.fromarray(x[..., 0] if x.shape[2] == 1 else x) for x in images)
        images = np.stack([np.asarray(x.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX)) for x in pictures])
    return images.reshape(len(images), -1)


def _look(judges: Judges, label: str, parts: Iterable[np.ndarray], count: int, *, real: bool = False) -> _Seen:
    def features(judge: FeatureJudge | None, images: np.ndarray) -> np.ndarray:
        return (judge.cached_features if real else judge.features)(images) if judge else np.empty([len(images), 0])

    seen = []
    with progress(label, count) as advance:
        for images in parts:
            seen.append((features(judges.features, images), features(judges.prompts, images), _thumbnails(images)))
            advance(len(images))
    return _Seen(*map(np.concatenate, zip(*seen, strict=True)))


def _images(config: VaeConfig, split: SplitFiles, start: int, count: int) -> Iterator[np.ndarray]:
    batches = partial(input_fns.evaluation_batches, config, split, _PART)
    with damage.named(lambda: (file.path for file in split.files)), closing(host.read(batches)) as read:
        for first, batch in zip(range(0, start + count, _PART), read, strict=False):
            if len(images := batch["image"][max(0, start - first) : start + count - first]):
                yield images


def _sample_count(settings: Quality, split: SplitFiles, train: SplitFiles) -> int:
    """The real images' own figure needs as many again that are not among them."""
    count = min(settings.samples, split.records, train.records // (2 if split.name == "train" else 1))
    if count < 2:
        raise UserError(f"The {split.name} split has too few images for --quality. Set dataset.eval_path to more.")
    return count


class QualityEvaluation(ABC):
    """Of the pictures that a model makes for the first `count` examples of a split."""

    def __init__(
        self, model: StoredModel, settings: Quality, engine: Engine, split: SplitFiles, train: SplitFiles
    ) -> None:
        self._model, self._settings, self._engine, self._split, self._train = model, settings, engine, split, train
        self.count = count = _sample_count(settings, split, train)
        self._judges = judges = self._load_judges()
        self._read = partial(_images, model.vae.config)
        say(f"Judging {count:,} pictures of each kind, on the {judges.features.device}.")
        if count < TRUSTED_SAMPLES:
            warn(
                f"{count:,} samples are too few to trust: the figures are noisy, and the Fréchet distance is mostly "
                f"bias. Compare it only at equal counts. It takes --samples {TRUSTED_SAMPLES} and as many real images."
            )
        self._real = _look(judges, "Real images", self._read(split, 0, count), count, real=True)
        others = self._read(split, count, count) if split.records >= 2 * count else self._read(train, 0, count)
        self._others = _look(judges._replace(prompts=None), "Other real images", others, count, real=True)

    @abstractmethod
    def _load_judges(self) -> Judges: ...

    @abstractmethod
    def report(self, runner: Runner, encoded: SplitFiles) -> Row:
        """`encoded` is the split as the model reads it."""

    def _distances(self, seen: _Seen) -> Row:
        pair = seen.features, self._real.features
        return {"frechet_distance": distances.frechet(*pair), "kernel_distance": distances.kernel(*pair)}

    def _report(self, rows: list[Row], **facts: Any) -> Row:
        common = {"samples": self.count, "trusted": self.count >= TRUSTED_SAMPLES}
        return common | {"feature_judge": self._judges.features.name, **facts, "rows": rows}


class _OfReconstructions(QualityEvaluation):
    def _load_judges(self) -> Judges:
        if list(self._settings.guidance) != list(Quality.guidance):
            raise UserError(f"{self._model.folder} is a VAE, which takes no --guidance. Leave that out.")
        return Judges(FeatureJudge(self._settings.feature_judge, self._engine.gpus))

    def report(self, runner: Runner, encoded: SplitFiles) -> Row:
        made = map(runner.reconstruct, self._read(self._split, 0, self.count))
        sets = {"real": self._others, "reconstructions": _look(self._judges, "Reconstructions", made, self.count)}
        return self._report([{"pictures": name} | self._distances(seen) for name, seen in sets.items()])


class _OfSamples(QualityEvaluation):
    _model: StoredDalle

    def _load_judges(self) -> Judges:
        prompts = PromptJudge(self._settings.prompt_judge, self._engine.gpus)
        return Judges(FeatureJudge(self._settings.feature_judge, self._engine.gpus), prompts)

    def _nearest(self, sets: list[_Seen], searched: int) -> np.ndarray:
        """[sets, pictures], in one pass over the training images. The first set is the real one."""
        itself = np.full([len(sets), self.count], -1)
        if self._split.name == "train":
            itself[0] = np.arange(self.count)
        with progress("Searching the training images", searched) as advance:

            def training() -> Iterator[np.ndarray]:
                for images in self._read(self._train, 0, searched):
                    yield _thumbnails(images)
                    advance(len(images))

            pictures = np.concatenate([seen.thumbnails for seen in sets])
            return distances.to_nearest(pictures, training(), itself.ravel()).reshape(itself.shape)

    def report(self, runner: Runner, encoded: SplitFiles) -> Row:
        model, judge, count = self._model, self._judges.prompts, self.count
        assert judge
        # The dataset's can spell the words that an export's hides.
        tokenizer = Tokenizer.load(self._split.folder) if self._split.manifest else model.tokenizer
        with closing(host.read(partial(input_fns.evaluation_batches, runner.job.config, encoded, _PART))) as read:
            texts = (ids for batch in read for ids in batch["text"])
            prompts = [tokenizer.decode(ids) for ids in islice(texts, count)]
        distinct, own = np.unique(prompts, return_inverse=True)
        with progress("Prompts", len(distinct)) as advance:
            targets = judge.text_features(distinct.tolist(), advance)

        rows: list[Row] = [{"pictures": "real", "guidance": None} | self._distances(self._others)]
        sets = [self._real]
        with closing(assessment.vae_runner(model, self._engine)) as vae:
            for sampling in self._settings.samplings():
                drawing.warn_of_prompts(model, [], sampling)
                parts = drawing.draw_tokens(model, runner, [drawing.Request.of(model, prompts, sampling)])
                made = (vae.decode(part.tokens) for part in parts)
                sets.append(_look(self._judges, f"Samples at guidance {sampling.guidance:g}", made, count))
                rows.append({"pictures": "samples", "guidance": sampling.guidance} | self._distances(sets[-1]))
        searched = min(self._train.records, MAX_TRAINING_IMAGES)
        for row, seen, nearest in zip(rows, sets, self._nearest(sets, searched), strict=True):
            row["prompt_match"] = distances.prompt_match(seen.for_prompts, targets, own)
            row["nearest_training"], row["nearest_training_5_percent"] = np.percentile(nearest, [50, 5]).tolist()
        chance = distances.chance_match(len(distinct))
        return self._report(rows, prompt_judge=judge.name, chance_match=chance, training_images_searched=searched)


def evaluation_of(
    model: StoredModel, settings: Quality, engine: Engine, split: SplitFiles, train: SplitFiles
) -> QualityEvaluation:
    kind = _OfSamples if isinstance(model, StoredDalle) else _OfReconstructions
    return kind(model, settings, engine, split, train)
