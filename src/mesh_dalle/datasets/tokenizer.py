"""Text to token ids: a BPE trained on the captions, or any Hugging Face tokenizer."""

import hashlib
import json
import os
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from mesh_dalle import storage
from mesh_dalle.datasets.manifest import REBUILD
from mesh_dalle.errors import UserError

FILE_NAME = "tokenizer.json"
HIDDEN = "<hidden-"  # then its id and >, for a token that is not spelt

_HUB_NAMES = {"gpt2": "openai-community/gpt2"}
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f]")
# Zero-width spaces, halves of a cut emoji, and the colour codes in a captioning program's redirected output.
_INVISIBLE_CHARACTERS = re.compile("[\u200b\ufeff\ud800-\udfff]|\x1b\\[[0-9;]*m")
# Its ids tell apart tokenizers that share a vocabulary but differ in case folding, accents or word splitting.
_PROBE = "A Café's 12 naïve RED-cats, ﬁne (猫)!"


def clean_caption(text: str) -> str:
    """One line with single spaces, and accents composed the same way whichever system typed them."""
    text = _CONTROL_CHARACTERS.sub(" ", _INVISIBLE_CHARACTERS.sub("", text))
    return " ".join(unicodedata.normalize("NFC", text).split())


def has_control_characters(text: str) -> bool:
    """Other than white space. They are a sign of a terminal's output, or of text decoded in the wrong way."""
    return any(not character.isspace() for character in _CONTROL_CHARACTERS.findall(text))


def is_a_path(name: str) -> bool:
    """A name on the Hub is `model` or `owner/model`."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or name.endswith(".json"):
        return True
    owner, _, _ = name.rpartition("/")
    return bool(owner) and os.path.isdir(owner)


def digest(word: str) -> str:
    """What stands for a word that an export may not spell."""
    return hashlib.blake2b(word.encode(), digest_size=8, person=b"mesh-dalle").hexdigest()


def _case_folding() -> normalizers.Normalizer:
    """Lower case alone would leave "STRASSE" and "Straße" two words, and likewise in Greek, Turkish and Armenian."""
    letters = (chr(n) for n in range(0x10000) if unicodedata.is_normalized("NFD", chr(n)) and chr(n).islower())
    folds = {x: folded for x in letters if (folded := x.upper().lower()) != x} | {"i\u0307": "i"}
    rules = (normalizers.Replace(letter, folded) for letter, folded in folds.items())
    return normalizers.Sequence([normalizers.Lowercase(), normalizers.NFD(), *rules, normalizers.NFC()])


class Tokenizer:
    """Plain tokenisation: nothing is added, padded or cut. Its last id is for padding, and no text produces it."""

    def __init__(self, definition: str) -> None:
        """`definition` is the text of a tokenizer.json."""
        self.definition = definition
        self._backend: Any = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # so "<|endoftext|>" in a caption is spelt out as text
        if self.is_bpe:
            self._backend.model.dropout = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.definition,)  # the library's own pickle forgets encode_special_tokens

    @classmethod
    def train(cls, captions: Iterable[str], vocab_size: int) -> "Tokenizer":
        """A byte-level BPE that ignores letter case, of at most `vocab_size` ids, padding included."""
        backend = tokenizers.Tokenizer(models.BPE())
        backend.normalizer = _case_folding()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)  # a word is the same first or later
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=vocab_size - 1, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator(map(clean_caption, captions), trainer)
        return cls(backend.to_str())

    @classmethod
    def load(cls, folder: str) -> "Tokenizer":
        """The tokenizer saved with a dataset or a run."""
        return cls._read(storage.join(folder, FILE_NAME))

    @classmethod
    def _read(cls, path: str) -> "Tokenizer":
        if not storage.exists(path):
            raise UserError(f"{path} is missing. Copy it from the dataset or, if it is the dataset's, {REBUILD}.")
        content = storage.read_bytes(path)
        try:
            return cls(content.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            remedy = f"Restore it from a copy or, if it is a dataset's, {REBUILD}."
            raise UserError(f"{path} is damaged or not a tokenizer ({error}). {remedy}") from error

    @classmethod
    def named(cls, name_or_path: str) -> "Tokenizer":
        """`gpt2`, a name on the Hugging Face Hub, a folder or a tokenizer.json."""
        if storage.exists(storage.join(name_or_path, FILE_NAME)):
            return cls.load(name_or_path)
        if storage.exists(name_or_path) and not storage.is_folder(name_or_path):
            return cls._read(name_or_path)
        if not storage.exists(name_or_path) and is_a_path(name_or_path):
            raise UserError(f"The tokenizer {name_or_path} is missing: there is no such file or folder.")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it warns that PyTorch is absent
        from transformers import AutoTokenizer

        try:
            fetched = AutoTokenizer.from_pretrained(_HUB_NAMES.get(name_or_path, name_or_path), trust_remote_code=False)
            return cls(fetched.backend_tokenizer.to_str())
        except Exception as error:  # the hub, its HTTP client and the converters each have their own
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"Cannot load the tokenizer {name_or_path!r} ({reason}). "
                "Give a Hugging Face name (which needs the network once), a folder or a tokenizer.json."
            ) from error

    def save(self, folder: str) -> None:
        storage.write_bytes(storage.join(folder, FILE_NAME), self.definition.encode())

    def encode(self, text: str) -> list[int]:
        if self.hidden_words:
            return [self._backend.token_to_id(token) for tokens in self._tokens_by_word(text) for token in tokens]
        return self._backend.encode(clean_caption(text), add_special_tokens=False).ids

    def unknown_characters(self, text: str) -> str:
        """Those that become the unknown token, which says nothing of them. A byte-level BPE has no such token."""
        unknown = self._model.get("unk_id", self._backend.token_to_id(self._model.get("unk_token") or ""))
        if unknown is None:
            return ""
        encoding = self._backend.encode(text := clean_caption(text), add_special_tokens=False)
        spans = (span for token, span in zip(encoding.ids, encoding.offsets, strict=True) if token == unknown)
        return "".join(text[start:end] for start, end in spans).replace(" ", "")

    def normalised(self, text: str) -> str:
        text, normalizer = clean_caption(text), self._backend.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def pieces(self, text: str) -> list[str]:
        """The words and marks of normalised text, as a BPE spells them before it merges their letters."""
        return [piece for piece, _ in self._backend.pre_tokenizer.pre_tokenize_str(text)]

    def tokens_of(self, piece: str) -> list[str]:
        if ids := self.hidden_words.get(digest(piece)):
            return [self._backend.id_to_token(token) for token in ids]
        return [token.value for token in self._backend.model.tokenize(piece)]

    @cached_property
    def hidden_words(self) -> dict[str, list[int]]:
        """The ids of the pieces that no merges lead to, by `digest`. See `hiding`."""
        return self._model.get("hidden_words", {})

    def decode(self, ids: Iterable[int]) -> str:
        """Padding is left out."""
        known = [int(token) for token in ids if 0 <= token < self.vocab_size - 1]
        return self._backend.decode(known, skip_special_tokens=False).strip()

    @cached_property
    def vocab_size(self) -> int:
        return max(self._backend.get_vocab().values()) + 2

    @cached_property
    def fingerprint(self) -> str:
        if inherited := self._model.get("fingerprint"):  # hiding words changes the meaning of no id
            return inherited
        content = [sorted(self._backend.get_vocab().items()), list(self.merge_ranks), self.encode(_PROBE)]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    @property
    def is_bpe(self) -> bool:
        return isinstance(self._backend.model, models.BPE)

    @property
    def can_grow(self) -> bool:
        """Whether it is a BPE that splits text into words first, and marks neither their middles nor their ends."""
        marks = (self._model.get(key) for key in ("continuing_subword_prefix", "end_of_word_suffix"))
        return self.is_bpe and self._backend.pre_tokenizer is not None and not any(marks)

    def with_words(self, captions: Iterable[str], most: int) -> "Tokenizer":
        """With up to `most` more ids, which make single tokens of the captions' words, the commonest first."""
        grown, words = Tokenizer(self.definition), Counter[tuple[str, ...]]()
        for caption in captions:
            words.update(tuple(tokens) for tokens in self._tokens_by_word(caption) if len(tokens) > 1)
        vocabulary, rng = self._backend.get_vocab(), random.Random(0)
        first = self.vocab_size - 1 - len(vocabulary)  # ids may have gaps
        limit = len(vocabulary) + most
        for tokens, _ in words.most_common():
            # New merges come last, so every word reaches the tokens that it had before any of them applies.
            while len(pieces := grown._merge(list(tokens), 0, rng)) > 1 and len(vocabulary) < limit:
                grown.merge_ranks[pieces[0], pieces[1]] = len(grown.merge_ranks)
                vocabulary.setdefault(pieces[0] + pieces[1], first + len(vocabulary))
        definition = json.loads(self.definition)
        definition["model"] |= {"vocab": vocabulary, "merges": list(grown.merge_ranks)}
        definition["model"].pop("fingerprint", None)
        return Tokenizer(json.dumps(definition, ensure_ascii=False))

    def extends(self, other: "Tokenizer") -> bool:
        """Whether `with_words` could have made this of `other`."""
        spelt = {pair for pair in other._backend.get_vocab().items() if not pair[0].startswith(HIDDEN)}
        if not self.can_grow or not spelt <= self._backend.get_vocab().items():
            return False
        ends = [[x for token in each.encode(_PROBE) for x in self.pieces_below(token, 0)] for each in (self, other)]
        return other.merge_ranks.items() <= self.merge_ranks.items() and ends[0] == ends[1]

    def pieces_below(self, token: int, limit: int) -> list[int]:
        """The ids that `token` was merged from, as far back as it takes for each to be under `limit`."""
        halves = self.halves.get(self._backend.id_to_token(token)) if token >= limit else None
        ids = map(self._backend.token_to_id, halves or ())
        return [piece for half in ids for piece in self.pieces_below(half, limit)] or [token]

    def _tokens_by_word(self, text: str) -> Iterable[list[str]]:
        encoding = self._backend.encode(clean_caption(text), add_special_tokens=False)
        words: dict[int, list[str]] = {}
        for word, token in zip(encoding.word_ids, encoding.ids, strict=True):
            words.setdefault(word, []).append(self._backend.id_to_token(token))
        return map(self.tokens_of, map("".join, words.values())) if self.hidden_words else words.values()

    def encode_with_dropout(self, text: str, dropout: float, rng: random.Random) -> list[int]:
        """BPE dropout (Provilkov et al., 2020), which the library has too, but without a seed."""
        words = self._tokens_by_word(text)
        pieces = (piece for tokens in words for piece in self._merge(self._unmerge(tokens), dropout, rng))
        return [self._backend.token_to_id(piece) for piece in pieces]

    def _unmerge(self, tokens: Iterable[str]) -> list[str]:
        return [p for token in tokens for p in (self._unmerge(self.halves[token]) if token in self.halves else [token])]

    def _merge(self, pieces: list[str], dropout: float, rng: random.Random) -> list[str]:
        """Each round leaves out every possible merge with probability `dropout`, and applies the best of the rest."""
        ranks = self.merge_ranks
        while kept := [(ranks[p], i) for i, p in enumerate(pairwise(pieces)) if p in ranks and rng.random() >= dropout]:
            _, at = min(kept)
            pieces[at : at + 2] = [self._joined(pieces[at], pieces[at + 1])]
        return pieces

    def _joined(self, left: str, right: str) -> str:
        return left + right.removeprefix(self._model.get("continuing_subword_prefix") or "")

    @cached_property
    def _model(self) -> dict[str, Any]:
        return json.loads(self.definition)["model"]

    @cached_property
    def merge_ranks(self) -> dict[tuple[str, ...], int]:
        merges = self._model.get("merges", [])  # "a b" in older files, ["a", "b"] in newer ones
        return {tuple(pair.split(" ") if isinstance(pair, str) else pair): rank for rank, pair in enumerate(merges)}

    @cached_property
    def halves(self) -> dict[str, tuple[str, ...]]:
        return {self._joined(*pair): pair for pair in self.merge_ranks}

    @cached_property
    def outermost(self) -> dict[str, int]:
        """The ids of the merged tokens that are half of no other: a guess at the captions' words."""
        inner = {half for pair in self.halves.values() for half in pair}
        return {token: self._backend.token_to_id(token) for token in self.halves if token not in inner}
