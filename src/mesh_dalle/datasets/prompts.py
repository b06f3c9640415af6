"""From prompts to the sampler's input."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mesh_dalle.config.sampling import CONTROLS, NOT_GIVEN, Sampling
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.runtime.console import warn


def _ids(tokenizer: Tokenizer, prompts: Sequence[str], length: int) -> list[list[int]]:
    encoded = {prompt: tokenizer.encode(prompt) for prompt in dict.fromkeys(prompts)}
    if cut := [ids for ids in encoded.values() if len(ids) > length]:
        longest = max(cut, key=len)
        which = "a prompt" if len(cut) == 1 else f"{len(cut):,} prompts are too long. One"
        kept = tokenizer.decode(longest[:length])
        warn(f"{which} of {len(longest):,} tokens was cut to the model's {length}: {kept!r}")
    if lost := "".join(dict.fromkeys("".join(map(tokenizer.unknown_characters, encoded)))):
        warn(f"the model's tokenizer has no id for these characters, so it cannot read them: {lost[:40]}")
    return [encoded[prompt] for prompt in prompts]


def _noise_keys(texts: list[list[int]], sampling: Sampling) -> np.ndarray:
    """From the seed, the prompt and the sample's number, so a picture does not depend on what is drawn beside it."""
    drawn, digests = Counter[str](), []
    for name in (f"{sampling.seed} {text}" for text in texts):
        for _ in range(sampling.candidates):
            digests.append(hashlib.blake2b(f"{name} {drawn[name]}".encode(), digest_size=4).digest())
            drawn[name] += 1
    return np.frombuffer(b"".join(digests), "<i4")


def sampler_features(
    config: DalleConfig,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    sampling: Sampling,
    given: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """A row for each candidate, a prompt's together. Each keeps the tokens that the grid `given` has."""
    *texts, contrast = _ids(tokenizer, [*prompts, sampling.negative_prompt], config.text_seq_len)
    return features_of_ids(config, texts, sampling, given, contrast)


def padded(config: DalleConfig, ids: Sequence[int]) -> list[int]:
    return [*ids, *[config.text_vocab_size - 1] * config.text_seq_len][: config.text_seq_len]


def features_of_ids(
    config: DalleConfig,
    captions: Sequence[Sequence[int]],
    sampling: Sampling,
    given: np.ndarray | None = None,
    negative: Sequence[int] = (),
) -> dict[str, np.ndarray]:
    *texts, contrast = (padded(config, ids) for ids in (*captions, negative))
    count, cells = len(texts) * sampling.candidates, config.grid.area
    features = {
        "text": np.repeat(np.array(texts, np.int32), sampling.candidates, 0),
        "contrast": np.broadcast_to(np.array(contrast, np.int32), [count, len(contrast)]),
        "given": np.broadcast_to(np.array(NOT_GIVEN if given is None else given.ravel(), np.int32), [count, cells]),
        "noise": _noise_keys(texts, sampling),
    }
    for name in CONTROLS:
        features[name] = np.full(count, getattr(sampling, name), np.int32 if name == "top_k" else np.float32)
    if sampling.guidance <= 1:  # which favours no unlikely code
        features["plausibility"][:] = 0
    return features
