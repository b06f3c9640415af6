"""A dataset of what a model itself writes and draws, to remind it of that while it is fine-tuned on other things."""

import heapq
from collections import Counter
from contextlib import closing

import numpy as np

from mesh_dalle import storage
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.datasets import records
from mesh_dalle.datasets.build import images, vocabulary
from mesh_dalle.datasets.manifest import Manifest
from mesh_dalle.datasets.pixels import in_colour
from mesh_dalle.datasets.prompts import features_of_ids, padded
from mesh_dalle.datasets.tokenizer import HIDDEN, Tokenizer
from mesh_dalle.engines.interface import Engine, Runner
from mesh_dalle.runs.stored_model import StoredDalle
from mesh_dalle.runtime.console import progress
from mesh_dalle.training.assessment import vae_runner

Ids = tuple[int, ...]

_DRAWS = 32  # of a caption from each first token. One that is at least this likely after it is sure to be found.
_BATCH, _SHARD = 128, 4096


def _first_tokens(model: StoredDalle) -> list[int]:
    """The model does not predict a caption's first token. So these are the first of each word that it knows."""
    tokenizer, words = model.tokenizer, model.words
    spelt = [
        tokenizer.encode(word) for word in sorted({*words.counts, *(words.seen or ())}) if not word.startswith("#")
    ]
    firsts = {ids[0] for ids in (*spelt, *tokenizer.hidden_words.values()) if ids}
    return sorted(firsts) or list(range(tokenizer.vocab_size - 1))


def written_captions(model: StoredDalle, runner: Runner, most: int) -> list[Ids]:
    """The likeliest first. Draws that agree so far share a pass, and are dealt evenly over the next token's odds."""
    config, rng = model.config, np.random.default_rng(0)
    firsts = rng.permutation(_first_tokens(model))[:most].tolist()
    growing, done = Counter[Ids]({(token,): _DRAWS for token in firsts}), Counter[Ids]()
    for last in range(0 if config.text_encoder else config.text_seq_len - 1):  # an encoder's model predicts no text
        if not (prefixes := heapq.nlargest(2 * most, growing.items(), key=lambda pair: pair[1])):
            break
        text, growing = np.array([padded(config, ids) for ids, _ in prefixes], np.int32), Counter()
        parts = runner.predict_in_parts("next_word", {"text": text, "last": np.full(len(text), last, np.int32)})
        rows = (logits[: config.text_vocab_size] for part in parts for logits in part["logits"])
        for (ids, draws), logits in zip(prefixes, rows, strict=True):
            odds = np.cumsum(np.exp(logits - logits.max()), dtype=np.float64)
            for token in np.searchsorted(odds, (np.arange(draws) + rng.random()) / draws * odds[-1]).tolist():
                if token == config.text_vocab_size - 1:
                    done[ids] += 1
                else:
                    growing[(*ids, token)] += 1
    return [ids for ids, _ in (done + growing).most_common(most)]


def _in_new_words(ids: Ids, old: Tokenizer, new: Tokenizer) -> list[int]:
    """A hidden word cannot be spelt, and keeps its ids in a tokenizer that has grown."""
    return list(ids) if HIDDEN in (text := old.decode(ids)) else new.encode(text)


def write(model: StoredDalle, tokenizer: Tokenizer, engine: Engine, count: int, folder: str) -> None:
    """`count` examples, whose captions are in `tokenizer`, which extends the model's."""
    config, job = model.config, engine.job_for_stored(model.config, {"predict_batch_size": _BATCH})
    storage.make_folder(folder)
    with (
        closing(engine.runner(job, model.checkpoint)) as runner,
        closing(vae_runner(model, engine, _BATCH)) as vae,
        progress("Drawing", count) as advance,
    ):
        written = written_captions(model, runner, count)
        captions = [written[number % len(written)] for number in np.random.default_rng(0).permutation(count)]
        payloads: list[bytes] = []
        for part in runner.predict_in_parts("sample", features_of_ids(config, captions, Sampling())):
            pictures = vae.decode(part["tokens"].reshape(-1, *config.grid))
            for tokens, picture in zip(part["tokens"], pictures, strict=True):
                caption = _in_new_words(captions[len(payloads)], model.tokenizer, tokenizer)
                image = images.encode(picture if config.n_channels == 4 else in_colour(picture), "png")
                payloads.append(records.encode_example({"image": image, "caption": caption, "tokens": tokens.tolist()}))
            advance(len(pictures))
    shards = [
        records.write_shard(folder, f"train-{number:05}.tfrecords", payloads[start : start + _SHARD])
        for number, start in enumerate(range(0, count, _SHARD))
    ]
    Manifest(
        image_size=model.vae.config.dataset.image_size,
        transparent=config.n_channels == 4,
        tokenizer=vocabulary.save(folder, "replay", tokenizer),
        shards={"train": shards, "eval": []},
        vae_fingerprint=model.vae.fingerprint,
    ).write(folder)
