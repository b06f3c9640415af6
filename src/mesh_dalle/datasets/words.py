"""The words of a model's captions: so that a prompt with others can be warned of, and rare ones kept out of exports."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from mesh_dalle import storage
from mesh_dalle.datasets.hiding import COMMON
from mesh_dalle.datasets.records import caption_ids, decode_example, read_records
from mesh_dalle.datasets.splits import SplitFiles
from mesh_dalle.datasets.tokenizer import Tokenizer, digest
from mesh_dalle.errors import Damaged
from mesh_dalle.runtime.console import progress, warn

FILE_NAMES = LIST_FILE, COUNTS_FILE = "words.txt", "word_counts.json"
MAX_IMAGES = 500_000  # the devices wait while the captions are read
UNSEEN = "words that the model never saw, and so cannot draw"
_NAMED = 10
# Thai, Japanese and Chinese have no spaces, so each character counts as a word. `\w` lacks the combining marks.
_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+")


def _hidden(word: str) -> str:
    return word if word.startswith("#") else f"#{digest(word)}"


def _in_prompt(prompt: str, tokenizer: Tokenizer) -> list[str]:
    """The tokenizer decides whether letter case matters."""
    text = tokenizer.normalised(prompt) if tokenizer.hidden_words else tokenizer.decode(tokenizer.encode(prompt))
    return list(dict.fromkeys(_WORD.findall(text)))


@dataclass(frozen=True)
class Words:
    """The counts are of images, and may be too low."""

    seen: set[str] | None = None  # every word or its digest, if all the captions were read
    counts: Counter[str] = field(default_factory=Counter)
    piece_counts: Counter[str] = field(default_factory=Counter)  # of the tokenizer's own pieces
    never_first: set[str] = field(default_factory=set)  # those of `counts` that are known to begin no caption

    @classmethod
    def collect(cls, split: SplitFiles, tokenizer: Tokenizer, length: int) -> "Words":
        """From the first `length` tokens of the captions."""
        counts, piece_counts, firsts = Counter[str](), Counter[str](), set[str]()
        records = itertools.islice((record for file in split.files for record in read_records(file.path)), MAX_IMAGES)
        with progress("Listing the captions' words", min(split.records, MAX_IMAGES)) as advance:
            try:
                for record in records:
                    texts = {tokenizer.decode(ids[:length]) for ids in caption_ids(decode_example(record))}
                    captions = [_WORD.findall(text) for text in texts]
                    counts.update({word for words in captions for word in words})
                    firsts.update(words[0] for words in captions if words)
                    if tokenizer.can_grow:
                        piece_counts.update({piece for text in texts for piece in tokenizer.pieces(text)})
                    advance(1)
            except Damaged:  # training mends the shard when it reads it, and the next start lists the words
                return cls()
        return cls(set(counts) if split.records <= MAX_IMAGES else None, counts, piece_counts, set(counts) - firsts)

    @classmethod
    def load(cls, folder: str) -> "Words":
        listed, counted = (storage.join(folder, name) for name in FILE_NAMES)
        seen = set(storage.read_bytes(listed).decode(errors="replace").split()) if storage.exists(listed) else None
        if not storage.exists(counted):
            return cls(seen)
        found = storage.read_json(counted)
        return cls(seen, Counter(found["words"]), Counter(found["pieces"]), set(found.get("never_first", ())))

    def save(self, folder: str) -> None:
        listed, counted = (storage.join(folder, name) for name in FILE_NAMES)
        if self.seen is None:
            storage.remove(listed)
        else:
            storage.write_bytes(listed, "".join(f"{word}\n" for word in sorted(self.seen)).encode())
        words, pieces = (dict(sorted(each.items())) for each in (self.counts, self.piece_counts))
        storage.write_json(counted, {"words": words, "pieces": pieces, "never_first": sorted(self.never_first)})

    def __or__(self, other: "Words") -> "Words":
        """The same images may be in both, so each count is the larger, and not the sum."""
        seen = None if self.seen is None or other.seen is None else self.seen | other.seen
        never_first = (self.never_first | other.never_first) - self.maybe_first - other.maybe_first
        return Words(seen, self.counts | other.counts, self.piece_counts | other.piece_counts, never_first)

    @property
    def maybe_first(self) -> set[str]:
        """The words that may begin a caption, but for those that are known only by their digests."""
        return {word for word in (*self.counts, *(self.seen or ())) if not word.startswith("#")} - self.never_first

    def possible_pieces(self, tokenizer: Tokenizer) -> dict[str, int]:
        """`piece_counts` and, where those may lack some, whatever else the captions might have had."""
        if self.seen is not None and all(word in self.counts or word == _hidden(word) for word in self.seen):
            return self.piece_counts
        guesses = {token: int(token in tokenizer.outermost) for token in tokenizer.halves}
        for word in (self.seen or ()) if tokenizer.can_grow else ():
            guesses |= dict.fromkeys(tokenizer.pieces(f"{word} {word}-{word}"), 1)  # first, later, and after a mark
        return guesses | self.piece_counts

    def is_rare(self, word: str) -> bool:
        return self.counts[word] < COMMON

    def spells_a_rare_word(self, prompt: str, tokenizer: Tokenizer) -> bool:
        return any(self.is_rare(word) and self._may_have(word) for word in _in_prompt(prompt, tokenizer))

    def for_export(self) -> "Words":
        seen = self.seen and {_hidden(word) if self.is_rare(word) else word for word in self.seen}
        counts = Counter({word: COMMON for word in self.counts if not self.is_rare(word)})
        return Words(seen, counts, never_first=self.never_first & counts.keys())

    def _may_have(self, word: str) -> bool:
        return self.seen is None or word in self.seen or _hidden(word) in self.seen

    def unseen_in(self, prompt: str, tokenizer: Tokenizer) -> list[str]:
        return [word for word in _in_prompt(prompt, tokenizer) if not self._may_have(word)]

    def warn_of_unseen(self, prompts: Sequence[str], tokenizer: Tokenizer) -> None:
        """In one line, however many prompts there are."""
        unseen = [self.unseen_in(prompt, tokenizer) for prompt in dict.fromkeys(prompts)]
        if counts := Counter(word for each in unseen for word in each):
            affected = sum(map(bool, unseen))
            which = "a prompt has" if affected == 1 else f"{affected:,} prompts have"
            named = ", ".join(word[:40] for word, _ in counts.most_common(_NAMED))
            more = f" and {len(counts) - _NAMED:,} more" if len(counts) > _NAMED else ""
            warn(f"{which} {UNSEEN}: {named}{more}.")
