"""From prompts to pictures: candidates are drawn, decoded and ranked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mesh_dalle.config.sampling import Sampling
from mesh_dalle.datasets.prompts import sampler_features
from mesh_dalle.engines.interface import Arrays, Progress, Runner
from mesh_dalle.inference.editing import Kept
from mesh_dalle.runs.stored_model import StoredDalle
from mesh_dalle.runtime.console import warn
from mesh_dalle.steps.graphs import Task

_RANKED_AT_ONCE = 64  # so that only the candidates' tokens are held, not their pixels


class Pictures(NamedTuple):
    images: np.ndarray
    scores: np.ndarray


class Drawn(NamedTuple):
    tokens: np.ndarray  # [pictures, rows, columns]
    scores: np.ndarray  # [pictures]


class Request(NamedTuple):
    """Prompts that are ready for the sampler."""

    prompts: Sequence[str]
    sampling: Sampling
    kept: Kept | None
    features: Arrays  # a row for each candidate, a prompt's together

    @classmethod
    def of(cls, model: StoredDalle, prompts: Sequence[str], sampling: Sampling, kept: Kept | None = None) -> "Request":
        given = kept.tokens if kept else None
        return cls(prompts, sampling, kept, sampler_features(model.config, model.tokenizer, prompts, sampling, given))

    def pasted_on(self, images: np.ndarray) -> np.ndarray:
        return self.kept.pasted_on(images) if self.kept else images


def warn_of_prompts(model: StoredDalle, prompts: Sequence[str], sampling: Sampling) -> None:
    if sampling.needs_second_pass and not sampling.negative_prompt and not model.config.caption_dropout:
        warn("guidance and best-of compare with a blank caption, which this model never saw: its caption_dropout is 0.")
    model.words.warn_of_unseen([*prompts, sampling.negative_prompt], model.tokenizer)


def draw_tokens(
    model: StoredDalle, transformer: Runner, requests: Sequence[Request], advance: Progress = lambda _: None
) -> Iterator[Drawn]:
    """Every candidate, in parts as they are finished. The requests must agree on `needs_second_pass`."""
    first, *others = requests
    task: Task = "sample_in_two_passes" if first.sampling.needs_second_pass else "sample"
    features = first.features
    if others:
        features = {name: np.concatenate([each.features[name] for each in requests]) for name in features}
    for part in transformer.predict_in_parts(task, features):
        advance(len(part["score"]))
        yield Drawn(part["tokens"].reshape(-1, *model.config.grid), part["score"])


def chosen_tokens(parts: Iterable[Drawn], requests: Sequence[Request]) -> Iterator[np.ndarray]:
    """Those of each request's pictures, by the model's own scores."""
    ends = np.cumsum([len(each.features["text"]) for each in requests])[:-1]
    tokens, scores = (np.split(np.concatenate(x), ends) for x in zip(*parts, strict=True))
    for request, own, own_scores in zip(requests, tokens, scores, strict=True):
        yield own[_best(own_scores, request.sampling)] if request.sampling.is_ranked else own


def _best(scores: np.ndarray, sampling: Sampling) -> np.ndarray:
    rows = np.arange(len(scores)).reshape(-1, sampling.candidates)
    return np.take_along_axis(rows, np.argsort(-scores[rows], kind="stable")[:, : sampling.n], 1).ravel()


def _in_whole_groups(parts: Iterable[Drawn], group: int) -> Iterator[Drawn]:
    waiting: list[Drawn] = []
    count = 0
    for part in parts:
        waiting.append(part)
        count += len(part.scores)
        if ready := count // group * group:
            tokens, scores = map(np.concatenate, zip(*waiting, strict=True))
            yield Drawn(tokens[:ready], scores[:ready])
            waiting, count = [Drawn(tokens[ready:], scores[ready:])], count - ready


def best_pictures(
    parts: Iterable[Drawn],
    prompts: Sequence[str],
    sampling: Sampling,
    decode: Callable[[np.ndarray], np.ndarray],
    match: Callable[[np.ndarray, Sequence[str]], np.ndarray] | None,
) -> Iterator[Pictures]:
    """A prompt's best `n`, best first: by their scores, or by `match(images, the prompt of each)`."""
    group, first = sampling.candidates, 0
    for tokens, scores in _in_whole_groups(parts, group):
        if match:
            own = [prompts[(first + row) // group] for row in range(len(tokens))]
            batches = (slice(row, row + _RANKED_AT_ONCE) for row in range(0, len(tokens), _RANKED_AT_ONCE))
            scores = np.concatenate([match(decode(tokens[rows]), own[rows]) for rows in batches])
        best = _best(scores, sampling)
        first += len(tokens)
        yield Pictures(decode(tokens[best]), scores[best])
