"""A transformer's weights, extended to a longer text, a larger grid or more words, so that it starts where it was."""

import numpy as np

from mesh_dalle.config.extent import Extent, Spelt
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.config.vocabularies import padded_vocabulary
from mesh_dalle.datasets.tokenizer import Tokenizer

KEYS = ("text_seq_len", "image_grid", "text_vocab_size")


def holds(new: Spelt, old: Spelt) -> bool:
    """Whether one of `KEYS` has only grown."""
    return Extent.of(new).covers(Extent.of(old))


def _stretched(table: np.ndarray, rows: int) -> np.ndarray:
    """Each new row gets the embedding of its place in the picture."""
    places = ((np.arange(rows) + 0.5) * len(table) / rows - 0.5).clip(0, len(table) - 1)
    below, share = places.astype(int), (places % 1).astype(np.float32)[:, None]
    return table[below] * (1 - share) + table[np.minimum(below + 1, len(table) - 1)] * share


def _with_more_words(table: np.ndarray, new_rows: list[np.ndarray], old: Tokenizer) -> np.ndarray:
    """Padding is the last id, so it moves."""
    rows = np.stack([*table[: old.vocab_size - 1], *new_rows, table[old.vocab_size - 1]])
    return np.pad(rows, [[0, padded_vocabulary(len(rows)) - len(rows)], [0, 0]])


def grown(name: str, weight: np.ndarray, config: DalleConfig, old: Tokenizer, new: Tokenizer) -> np.ndarray:
    added, name = range(old.vocab_size - 1, new.vocab_size - 1), name.removeprefix("dalle/")
    if name in ("embedding/text_position", "embedding/text_padding"):
        return np.pad(weight, [[0, config.text_seq_len - len(weight)], [0, 0]], "edge")
    if name in ("embedding/row", "embedding/column"):
        return _stretched(weight, config.grid.height if name.endswith("row") else config.grid.width)
    if name == "embedding/text" and added:
        return _with_more_words(weight, [weight[new.pieces_below(token, added[0])].mean(0) for token in added], old)
    if name == "output/text" and added:  # an average logit is a small probability, so the old words keep theirs
        return _with_more_words(weight.T, [weight[:, : old.vocab_size].mean(1)] * len(added), old).T
    return weight
