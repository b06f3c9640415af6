"""Verifies every record of a dataset against its manifest, and gathers what there is to show."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

import cv2
import numpy as np

from mesh_dalle import storage
from mesh_dalle.datasets import records
from mesh_dalle.datasets.audit import Audit
from mesh_dalle.datasets.build import identity
from mesh_dalle.datasets.build.workspace import is_unfinished
from mesh_dalle.datasets.manifest import Manifest, Shard, read_manifest
from mesh_dalle.datasets.tokenizer import FILE_NAME, Tokenizer
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.console import progress

_EXAMPLES = 32
_FAULTS_SHOWN = 10


@dataclass
class Inspection:
    manifest: Manifest
    tokenizer: Tokenizer | None
    caption_lengths: Counter[int] = field(default_factory=Counter)  # how many captions have each length, in tokens
    pictures: list[np.ndarray] = field(default_factory=list)  # the first few, which the shuffle makes a fair sample
    captions: list[str] = field(default_factory=list)
    audit: dict[str, Any] = field(default_factory=dict)
    suspects: list[tuple[np.ndarray, str]] = field(default_factory=list)  # each with what it is, and all its captions

    def length_at(self, share: float) -> int:
        """The fewest tokens that hold this share of the captions whole."""
        lengths = sorted(self.caption_lengths)
        covered = accumulate(self.caption_lengths[length] for length in lengths)
        wanted = share * self.caption_lengths.total()
        return next(length for length, count in zip(lengths, covered, strict=True) if count >= wanted)


def inspect_dataset(folder: str) -> Inspection:
    """Raises a UserError that names each shard at fault."""
    manifest = read_manifest(folder)
    if manifest is None:
        if is_unfinished(folder):
            raise UserError(f"The build of {folder} did not finish. Run the same build-dataset command again.")
        raise UserError(f"{folder} is not a dataset: it has no manifest.json. Give the --out folder of build-dataset.")
    if manifest.kind != "images":
        raise UserError(f"{folder} is a token cache. Inspect the dataset that it was encoded from.")
    tokenizer = Tokenizer.load(folder) if manifest.tokenizer else None
    if tokenizer and manifest.tokenizer and tokenizer.fingerprint != manifest.tokenizer.fingerprint:
        raise UserError(f"{storage.join(folder, FILE_NAME)} is not the tokenizer that this dataset was built with.")

    found, faults, shards = Inspection(manifest, tokenizer), [], manifest.all_shards
    with closing(Audit(manifest, tokenizer)) as audit:
        with progress("Verifying records", sum(shard.records for shard in shards)) as advance:
            for shard in shards:
                try:
                    _verify_shard(storage.join(folder, shard.file), shard, found, audit, advance)
                except UserError as fault:
                    faults.append(str(fault))
        if faults:
            raise UserError("\n  ".join([f"{len(faults)} of {len(shards)} shards are bad:", *faults[:_FAULTS_SHOWN]]))
        found.audit = audit.report()
    kinds = {number: kind for kind, numbers in audit.suspects.items() for number in numbers}
    examples = dict(_examples(folder, shards, set(kinds)))
    for number, kind in kinds.items():
        captions = audit.captions_of(list(records.caption_ids(examples[number])))
        found.suspects.append((_pixels(examples[number]), f"[{kind}] {' | '.join(captions)}"))
    return found


def _examples(folder: str, shards: list[Shard], numbers: set[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    for shard, first in zip(shards, accumulate((shard.records for shard in shards), initial=0), strict=False):
        if wanted := {number for number in numbers if first <= number < first + shard.records}:
            payloads = islice(records.read_records(storage.join(folder, shard.file)), max(wanted) - first + 1)
            yield from ((n, records.decode_example(x)) for n, x in enumerate(payloads, first) if n in wanted)


def _pixels(features: dict[str, Any]) -> np.ndarray:
    """Empty if the image does not decode."""
    pixels = cv2.imdecode(np.frombuffer(features["image"][0], np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.ndim < 3:
        return np.empty(0)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def _verify_shard(path: str, shard: Shard, found: Inspection, audit: Audit, advance: Callable[[int], None]) -> None:
    remedy = "Copy it again, or delete it and run the same build-dataset command."
    if not storage.exists(path):
        raise UserError(f"{path} is missing. Copy it again, or run the same build-dataset command.")
    digest, count = hashlib.sha256(), 0
    for count, payload in enumerate(records.read_records(path), 1):
        digest.update(records.frame(payload))
        try:
            _verify_record(records.decode_example(payload), found, audit)
        except (ValueError, TypeError) as error:
            raise UserError(f"{path}, record {count:,}: {error}. {remedy}") from error
        advance(1)
    if count != shard.records:
        raise UserError(f"{path} has {count:,} records, and the manifest lists {shard.records:,}. {remedy}")
    if digest.hexdigest() != shard.sha256:
        raise UserError(f"{path} is not the file that the manifest lists: its SHA-256 differs. {remedy}")


def _verify_record(features: dict[str, Any], found: Inspection, audit: Audit) -> None:
    size, mode = found.manifest.size, "RGBA" if found.manifest.transparent else "RGB"
    if not any(features.get("image", [])) or "caption" not in features:
        raise ValueError("it lacks an image or a caption")
    if (pixels := _pixels(features)).shape != (*size, len(mode)):
        raise ValueError(f"its image is not {size} {mode}")
    if sum(features.get("more_caption_lengths", [])) != len(features.get("more_captions", [])):
        raise ValueError("its captions do not add up to their lengths")
    captions = list(records.caption_ids(features))
    ids = found.tokenizer.vocab_size - 1 if found.tokenizer else 0
    if not all(0 <= token < ids for caption in captions for token in caption):
        raise ValueError("a caption has an id that the tokenizer lacks")
    found.caption_lengths.update(len(caption) for caption in captions if caption)
    if found.manifest.has_identities and identity.FEATURE not in features:
        raise ValueError("it lacks its identity")
    audit.add(features, pixels, texts := audit.captions_of(captions))
    if len(found.pictures) < _EXAMPLES:
        found.pictures.append(pixels)
        found.captions.append(next(iter(texts), ""))
