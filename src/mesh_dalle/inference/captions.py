"""Captions that a model knows: those of its dataset, or else those that it writes itself."""

import heapq
from collections import Counter
from contextlib import suppress
from itertools import islice

import numpy as np

from mesh_dalle.config.schema import NO_PATH
from mesh_dalle.datasets.examples import examples_of
from mesh_dalle.datasets.prompts import padded
from mesh_dalle.datasets.splits import find_splits
from mesh_dalle.datasets.tokenizer import HIDDEN
from mesh_dalle.engines.interface import Runner
from mesh_dalle.errors import Failure
from mesh_dalle.runs.stored_model import StoredDalle

Ids = tuple[int, ...]

_DRAWS = 32  # of a caption from each first token. One that is at least this likely after it is sure to be found.
_LOOKED_AT = 512  # captions, for a few examples


def _first_tokens(model: StoredDalle) -> list[int]:
    """The model does not predict a caption's first token. So these are the first of each word that may begin one."""
    tokenizer = model.tokenizer
    spelt = map(tokenizer.encode, model.words.maybe_first)
    firsts = {ids[0] for ids in (*spelt, *tokenizer.hidden_words.values()) if ids}
    return sorted(firsts or tokenizer.outermost.values()) or list(range(tokenizer.vocab_size - 1))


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


def _of_the_dataset(model: StoredDalle) -> list[Ids]:
    """None, unless it is still where and as it was."""
    with suppress(Failure, OSError):
        if model.config.dataset.train_path != NO_PATH:
            splits = find_splits(model.config.dataset)
            if splits.fingerprint == model.info.dataset_fingerprint and splits.train.manifest:
                return [x.caption[: model.config.text_seq_len] for x in islice(examples_of(splits.train), _LOOKED_AT)]
    return []


def examples(model: StoredDalle, runner: Runner, count: int) -> list[str]:
    """Prompts to start from. Those that spell no rare word come first, since they say least about one picture."""
    if model.config.sample_prompts:
        return list(model.config.sample_prompts[:count])
    captions = _of_the_dataset(model) or written_captions(model, runner, _LOOKED_AT)
    texts = [text for text in dict.fromkeys(map(model.tokenizer.decode, captions)) if text and HIDDEN not in text]
    return sorted(texts, key=lambda text: model.words.spells_a_rare_word(text, model.tokenizer))[:count]
