"""A dataset with each image replaced by its VAE tokens: made once, a shard at a time, and found again by content."""

import hashlib
import itertools
import json
import posixpath
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import Any

from mesh_dalle import storage
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.datasets import damage, manifest, records
from mesh_dalle.datasets.manifest import Manifest, Shard, TokenizerInfo
from mesh_dalle.datasets.splits import SplitFiles, from_manifest, home_folder
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.engines.interface import Engine
from mesh_dalle.errors import Damaged, Failure, UserError
from mesh_dalle.runs.stored_model import StoredVae
from mesh_dalle.runtime.console import progress, say, warn
from mesh_dalle.training import encoding

_NAMING = 1  # in the digest that names a cache, so that a change of what it holds can give it another name


class Cache:
    """Of one split, as far as the shard that holds its first `examples`, or whole."""

    def __init__(
        self, config: DalleConfig, vae: StoredVae, tokenizer: Tokenizer, split: SplitFiles, examples: int | None = None
    ) -> None:
        self.config, self.vae, self.tokenizer, self.split = config, vae, tokenizer, split
        self.recipe = {
            "dataset_fingerprint": split.fingerprint,
            "image_size": self.config.dataset.image_size,
            "crops_per_image": self.config.crops_per_image,
            "random_crop": self.config.dataset.random_crop,
        }
        content = [_NAMING, self.vae.fingerprint, self.tokenizer.fingerprint, self.recipe]
        name = f"tokens-{split.name}-{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]}"
        self.folder = storage.join(self.config.token_cache or home_folder(self.config.dataset), name)
        starts = itertools.accumulate((file.records for file in split.files[:-1]), initial=0)
        self._wanted = range(sum(start < (examples or split.records) for start in starts))

    def _receipt(self, number: int) -> str:
        """Written after a shard, and so marks it as done until there is a manifest."""
        return storage.join(self.folder, f"{self.split.name}-{number:05}.json")

    def _receipts(self, numbers: Iterable[int]) -> dict[int, Any]:
        present, found = {storage.join(self.folder, name) for name in storage.names(self.folder)}, {}
        for number in (number for number in numbers if self._receipt(number) in present):
            with suppress(Damaged):  # its shard is encoded again
                found[number] = storage.read_json(self._receipt(number))
        return found

    def _drop_receipts(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            storage.remove(self._receipt(number))

    def _manifest(self) -> Manifest | None:
        try:
            found = manifest.read_manifest(self.folder)
        except Damaged:
            return None
        own = self.vae.fingerprint, self.tokenizer.fingerprint, len(self.split.files)
        if found and own != (
            found.vae_fingerprint,
            found.tokenizer and found.tokenizer.fingerprint,
            len(found.shards.get(self.split.name, [])),
        ):
            raise UserError(f"{self.folder} holds tokens of another VAE or tokenizer. Delete it to have it made again.")
        return found

    def _from_receipts(self) -> Manifest | None:
        receipts = self._receipts(self._wanted).values()
        if len(receipts) < len(self._wanted):
            return None
        lengths = Counter[str]()
        for receipt in receipts:
            lengths.update(receipt["caption_lengths"])
        source = self.split.manifest and self.split.manifest.tokenizer
        source = source if source and source.fingerprint == self.tokenizer.fingerprint else None
        name, size = self.config.tokenizer or "gpt2", self.tokenizer.vocab_size
        return Manifest(
            kind="tokens",
            image_size=self.config.dataset.image_size,
            tokenizer=source or TokenizerInfo(name=name, vocab_size=size, fingerprint=self.tokenizer.fingerprint),
            shards={self.split.name: [Shard(**receipt["shard"]) for receipt in receipts]},
            vae_fingerprint=self.vae.fingerprint,
            build=self.recipe | {"caption_lengths": dict(lengths)},
        )

    @property
    def _is_whole(self) -> bool:
        return len(self._wanted) == len(self.split.files)

    def _found(self) -> SplitFiles | None:
        """None unless every wanted shard is there."""
        listing = self._manifest() or (None if self._is_whole else self._from_receipts())
        if listing is None:
            return None
        listing.shards[self.split.name][len(self._wanted) :] = []
        try:
            return from_manifest(self.folder, listing, self.split.name)
        except UserError:  # a shard is missing or cut short
            return None

    def _is_there(self, shard: Shard, damaged: str | None) -> bool:
        path = storage.join(self.folder, shard.file)
        return path != damaged and storage.size_if_there(path) == shard.bytes

    def _listed(self) -> dict[int, Shard]:
        if finished := self._manifest():
            return dict(zip(self._wanted, finished.shards[self.split.name], strict=False))
        return {number: Shard(**receipt["shard"]) for number, receipt in self._receipts(self._wanted).items()}

    def _copy_from(self, earlier: "Cache") -> None:
        """From the cache of the same dataset before it grew. A copy keeps each cache whole by itself."""
        unchanged = {
            n for n, file in zip(self._wanted, earlier.split.files, strict=False) if file == self.split.files[n]
        }
        missing = unchanged - self._receipts(self._wanted).keys()
        shards = [(number, shard) for number, shard in earlier._listed().items() if number in missing]
        with progress(f"Copying tokens from {earlier.folder}", len(shards)) as advance:
            for number, shard in shards:
                lengths = Counter[int]()
                with suppress(Damaged, FileNotFoundError):  # then it is encoded
                    payloads = list(records.read_records(storage.join(earlier.folder, shard.file)))
                    for example in map(records.decode_example, payloads):
                        lengths.update(map(len, records.caption_ids(example)))
                    if records.write_shard(self.folder, shard.file, payloads) == shard:
                        self._write_receipt(number, shard, lengths)
                advance(1)

    def _write_receipt(self, number: int, shard: Shard, lengths: Counter[int]) -> None:
        storage.write_json(self._receipt(number), {"shard": shard.model_dump(), "caption_lengths": lengths})

    def _left_to_do(self, damaged: str | None) -> list[int]:
        finished = self._manifest()
        for split in [] if finished else self.split.before_appends:
            self._copy_from(Cache(self.config, self.vae, self.tokenizer, split))
        listed = self._listed()
        lost = [number for number, shard in listed.items() if not self._is_there(shard, damaged)]
        self._drop_receipts(lost)
        if lost:
            names = ", ".join(listed[number].file for number in lost[:9])
            say(f"Encoding again what is missing or damaged in {self.folder}: {names}.")
        if not finished:
            images = sum(self.split.files[n].records for n in self._wanted if n not in listed or n in lost)
            resuming = f"; {len(listed):,} of {len(self._wanted):,} shards are done" if listed else ""
            say(f"Encoding {images:,} {self.split.name} images into {self.folder}{resuming}.")
        return sorted({*self._wanted} - listed.keys() | {*lost})

    def _encode(self, numbers: list[int], engine: Engine) -> None:
        left, inputs = dict.fromkeys(numbers), (self.config, self.vae, self.tokenizer, self.split)
        with (
            damage.named(lambda: (self.split.files[number].path for number in left)),
            closing(encoding.encode(*inputs, numbers, self.folder, engine)) as shards,
        ):
            for number, shard, lengths in shards:
                self._write_receipt(number, shard, lengths)
                del left[number]

    def _finish(self, encoded: list[int]) -> None:
        if damage.has_changed(self.split):
            self._drop_receipts(encoded)
            raise Failure(f"The data in {self.split.folder} was replaced while it was encoded. Run the command again.")
        if finished := self._manifest():
            for number, receipt in self._receipts(encoded).items():  # another device may round to other tokens
                finished.shards[self.split.name][number] = Shard(**receipt["shard"])
            finished.write(self.folder)
            self._drop_receipts(encoded)
        elif self._is_whole and (finished := self._from_receipts()):
            finished.write(self.folder)
            self._drop_receipts(self._wanted)

    def _writing(self, is_first: bool) -> AbstractContextManager[None]:
        try:
            storage.make_folder(self.folder)
        except OSError as error:
            if storage.is_remote(self.folder):
                raise
            raise UserError(f"Cannot keep tokens in {self.folder} ({error.strerror}). Set token_cache.") from error
        waiting = f"Waiting for another process that is writing {self.folder}."
        return storage.locked(self.folder, waiting, wait=True) if is_first else nullcontext()

    def _warn_of_cut_captions(self, counts: dict[str, int]) -> None:
        lengths, limit = {int(length): count for length, count in counts.items()}, self.config.text_seq_len
        if cut := sum(count for length, count in lengths.items() if length > limit):
            warn(
                f"{cut:,} of {sum(lengths.values()):,} {self.split.name} captions are cut to text_seq_len, which is "
                f"{limit}. The longest has {max(lengths):,} tokens."
            )

    def files(self, engine: Engine, bad_shard: damage.DamagedShard | None = None) -> SplitFiles:
        """Encodes what is missing, and `bad_shard` again."""
        processes, damaged = engine.processes, bad_shard.path if bad_shard else None
        if damaged and processes.count > 1:  # the others may be waiting inside a step, and cannot be called back
            with suppress(FileNotFoundError):  # another host has moved it
                storage.rename(damaged, f"{damaged}.damaged")
            raise Failure(f"{damaged} is damaged, and is set aside. The same command encodes it again, and carries on.")
        found = None if damaged and posixpath.dirname(damaged) == self.folder else self._found()
        if processes.any(found is None):
            with self._writing(processes.is_first):
                left = processes.from_first(lambda: self._left_to_do(damaged))
                self._encode(left[processes.index :: processes.count], engine.alone())
                processes.wait()
                processes.from_first(lambda: self._finish(left))
                found = self._found()
        if found is None or found.manifest is None:
            raise UserError(
                f"Some of the tokens are not in {self.folder}. Set token_cache to a folder that all hosts share."
            )
        self._warn_of_cut_captions(found.manifest.build["caption_lengths"])
        return found


def longest_caption(splits: Iterable[SplitFiles]) -> int | None:
    """In tokens. Only a token cache has counted them."""
    counted = (split.manifest.build.get("caption_lengths", ()) for split in splits if split.manifest)
    return max(map(int, itertools.chain(*counted)), default=None)
