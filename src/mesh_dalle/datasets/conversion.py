"""Index entries to records, in worker processes. A record depends on its entry and the settings alone."""

import multiprocessing
import os
import pickle
import random
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import cv2
from PIL import ImageFile

from mesh_dalle.datasets import images, records
from mesh_dalle.datasets.index import Entry, seeded_hash
from mesh_dalle.datasets.settings import Settings
from mesh_dalle.datasets.sources.rows import Location, Problem
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.errors import Failure

_BATCH = 32
_BATCHES_AHEAD = 3  # for each worker; it bounds memory when writing is the slow side


class Record(NamedTuple):
    payload: bytes
    held_out: bool


@dataclass(frozen=True)
class Converter:
    settings: Settings
    background: images.Colour
    tokenizer: Tokenizer | None

    def __call__(self, entry: Entry) -> Record | Problem:
        return self.record(entry, self.image(entry))

    def image(self, entry: Entry) -> bytes | Problem:
        settings = self.settings
        try:
            pixels = images.square(_content(entry.location), settings.image_size, settings.fit, self.background)
        except images.BadImage as error:
            return Problem(error.reason, error.detail)
        return images.encode(pixels, settings.stored_format)

    def record(self, entry: Entry, image: bytes | Problem) -> Record | Problem:
        if isinstance(image, Problem):
            return image
        first, *more = self._token_lists(entry) or [[]]
        features: dict[str, bytes | list[int]] = {"image": image, "caption": first}
        if more:
            features["more_captions"] = [token for tokens in more for token in tokens]
            features["more_caption_lengths"] = [len(tokens) for tokens in more]
        # The side follows from the stored picture, so copies under other names cannot straddle the split.
        held_out = seeded_hash(self.settings.seed, image) < self.settings.eval_fraction * 2**63
        return Record(records.encode_example(features), held_out)

    def _token_lists(self, entry: Entry) -> list[list[int]]:
        if self.tokenizer is None:
            return []
        lists = [self.tokenizer.encode(caption) for caption in entry.captions]
        if dropout := self.settings.bpe_dropout:
            rng = random.Random(f"{self.settings.seed}:{entry.position}")
            again = entry.captions * (self.settings.bpe_variants - 1)
            lists += [self.tokenizer.encode_with_dropout(caption, dropout, rng) for caption in again]
        return lists


def _content(location: Location) -> str | bytes:
    if location.length is None:
        return location.path
    with open(location.path, "rb") as archive:
        archive.seek(location.start)
        return archive.read(location.length)


def _use_large_blocks() -> None:
    bytes(30 << 20)  # once glibc has freed a block this large, it stops handing each picture's pages back to the kernel
    ImageFile.MAXBLOCK = 4 << 20  # or Pillow hands a picture over in 64 KiB pieces, and copies it again to join them


def convert(converter: Converter, entries: Iterator[Entry], workers: int) -> Generator[Record | Problem, None, None]:
    """One result for each entry, in their order. One worker means this process."""
    if workers == 1:
        _use_large_blocks()
        yield from map(converter, entries)
        return
    context = multiprocessing.get_context("spawn")  # forking is unsafe once TensorFlow has started threads
    # An argument as large as a tokenizer would fill the start-up pipe, and workers would start one after another.
    shared = context.RawArray("B", pickle.dumps(converter))
    pool = ProcessPoolExecutor(workers, context, _start_worker, (shared,))
    pending: deque[Future[list[Record | Problem]]] = deque()
    try:
        while batch := list(islice(entries, _BATCH)):
            pending.append(pool.submit(_convert_batch, batch))
            if len(pending) > workers * _BATCHES_AHEAD:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    except BrokenProcessPool as error:
        raise Failure("A worker died, perhaps for lack of memory. Run again with fewer --workers to resume.") from error
    finally:
        pool.shutdown(cancel_futures=True)


_converter: Converter  # set in each worker


def _start_worker(pickled_converter: Any) -> None:
    global _converter
    _converter = pickle.loads(bytes(pickled_converter))
    cv2.setNumThreads(1)
    _use_large_blocks()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers would wait for ever on a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _convert_batch(batch: list[Entry]) -> list[Record | Problem]:
    # All the pictures first: each one would push the tokenizer out of the processor's caches.
    pictures = [_converter.image(entry) for entry in batch]
    return list(map(_converter.record, batch, pictures))
