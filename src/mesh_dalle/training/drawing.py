"""From prompts to image tokens, and from a model to a sheet of its pictures."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from mesh_dalle.compat import tf
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.console import warn
from mesh_dalle.datasets import input_fns
from mesh_dalle.datasets.splits import SplitFiles
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.models.sampling import CONTROLS, NOT_GIVEN
from mesh_dalle.sheets import contact_sheet
from mesh_dalle.training.cluster import Cluster
from mesh_dalle.training.estimators import Arrays, Progress
from mesh_dalle.training.mesh import Job, job_for_stored
from mesh_dalle.training.predictor import Predictor
from mesh_dalle.training.stored import StoredModel

MAX_SHEET_PICTURES = 256


class Drawn(NamedTuple):
    tokens: np.ndarray  # [prompts x n, grid, grid]
    scores: np.ndarray  # [prompts x n]


def _text_ids(tokenizer: Tokenizer, prompt: str, length: int) -> list[int]:
    ids = tokenizer.encode(prompt)
    if len(ids) > length:
        warn(f"a prompt of {len(ids):,} tokens was cut to the model's {length}: {tokenizer.decode(ids[:length])!r}")
    return ids[:length] + [tokenizer.vocab_size - 1] * (length - len(ids))


def _noise_keys(texts: list[list[int]], sampling: Sampling) -> np.ndarray:
    """From the seed, the prompt and the sample's number, so a picture does not depend on what is drawn beside it."""
    drawn, digests = Counter[str](), []
    for name in (f"{sampling.seed} {text}" for text in texts):
        for _ in range(sampling.candidates):
            digests.append(hashlib.blake2b(f"{name} {drawn[name]}".encode(), digest_size=4).digest())
            drawn[name] += 1
    return np.frombuffer(b"".join(digests), "<i4")


def draw_tokens(
    transformer: Predictor,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    sampling: Sampling,
    top: np.ndarray | None = None,
    advance: Progress = lambda _: None,
) -> Drawn:
    """`top` is the first rows of the grid, which every sample keeps. With `best_of`, a prompt's best come first."""
    config = transformer.job.config
    assert isinstance(config, DalleConfig)
    sampling.check_count(len(prompts))
    if sampling.needs_blank_caption and not config.caption_dropout:
        warn("guidance and best-of compare with a blank caption, which this model never saw: its caption_dropout is 0.")
    texts = [_text_ids(tokenizer, prompt, config.text_seq_len) for prompt in prompts]
    count, grid = len(prompts) * sampling.candidates, config.image_grid
    given = np.full([grid, grid], NOT_GIVEN, np.int32)
    if top is not None:
        given[: len(top)] = top
    features = {
        "text": np.repeat(np.array(texts, np.int32), sampling.candidates, 0),
        "given": np.broadcast_to(given.ravel(), [count, grid * grid]),
        "noise": _noise_keys(texts, sampling),
    }
    for name in CONTROLS:
        features[name] = np.full(count, getattr(sampling, name), np.int32 if name == "top_k" else np.float32)

    result = transformer("sample_in_two_passes" if sampling.needs_blank_caption else "sample", features, advance)
    kept = np.arange(count).reshape(len(prompts), -1)
    if sampling.best_of:
        kept = np.take_along_axis(kept, np.argsort(-result["score"][kept], kind="stable")[:, : sampling.n], 1)
    return Drawn(result["tokens"][kept.ravel()].reshape(-1, grid, grid), result["score"][kept.ravel()])


def vae_predictor(model: StoredModel, cluster: Cluster) -> Predictor:
    """Beside a TPU it runs on the host, which is quicker for a few pictures than compiling another program."""
    here = Cluster() if cluster.is_tpu or cluster.workers else cluster
    return Predictor(job_for_stored(model.vae_config, here), model.vae.checkpoint)


def _first_examples(job: Job, split: SplitFiles, count: int) -> Arrays:
    with tf.Graph().as_default(), tf.Session(config=Cluster().session_config()) as session:
        batches = input_fns.evaluation_batches(job.config, split, min(count, split.records))
        return session.run(tf.data.experimental.get_single_element(batches.take(1)))


def progress_sheet(model: StoredModel, job: Job, split: SplitFiles) -> np.ndarray:
    """A VAE's first images beside their reconstructions, or a transformer's pictures of the same prompts each time."""
    config = job.config
    count = min(max(1, config.predict_steps) * config.predict_batch_size, MAX_SHEET_PICTURES)
    with closing(vae_predictor(model, job.cluster)) as vae:
        if not isinstance(config, DalleConfig):
            originals = _first_examples(job, split, count)["image"]
            pairs = np.stack([originals, vae("reconstruct", {"image": originals})["image"].astype(np.uint8)], 1)
            return contact_sheet(list(np.concatenate(list(pairs))), ["original", "from codes"] * len(pairs), columns=8)
        prompts = config.sample_prompts[:MAX_SHEET_PICTURES]
        prompts = prompts or [model.tokenizer.decode(ids) for ids in _first_examples(job, split, count)["text"]]
        with closing(Predictor(job, model.checkpoint)) as transformer:
            tokens = draw_tokens(transformer, model.tokenizer, prompts, Sampling()).tokens
        return contact_sheet(list(vae("decode", {"tokens": tokens})["image"].astype(np.uint8)), prompts)
