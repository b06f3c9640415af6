"""Turns shards of images into shards of tokens, on this host's devices."""

import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.datasets import input_fns, records
from mesh_dalle.datasets.manifest import Shard
from mesh_dalle.datasets.splits import File, SplitFiles
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.engines.interface import Arrays, Engine, Progress
from mesh_dalle.errors import Failure, UserError
from mesh_dalle.runs.stored_model import StoredVae
from mesh_dalle.runtime.console import progress

_PIXELS_PER_BATCH = 2**17  # on a device
_LARGEST_BATCH = 128  # Estimator sends every TPU core the whole batch

_Example = dict[str, Any]
_Crop = tuple[np.ndarray, bytes]  # its tokens and, with an image's first crop, the record


class Encoded(NamedTuple):
    number: int
    shard: Shard
    caption_lengths: Counter[int]


def shard_name(split: SplitFiles, number: int) -> str:
    return f"{split.name}-{number:05}.tfrecords"


def _crops(batches: Iterator[Arrays], advance: Progress) -> Iterator[_Crop]:
    for batch in batches:
        yield from zip(batch["tokens"], batch.get(input_fns.RECORD, itertools.repeat(b"")), strict=False)
        advance(len(batch["tokens"]))


def _in_own_words(split: SplitFiles, tokenizer: Tokenizer) -> Callable[[_Example], _Example]:
    """For a dataset that is mixed in, and was built with another tokenizer."""
    written = split.manifest and split.manifest.tokenizer
    if not written or written.fingerprint == tokenizer.fingerprint:
        return lambda example: example
    theirs = Tokenizer.load(split.folder)

    def rewritten(example: _Example) -> _Example:
        first, *more = (tokenizer.encode(theirs.decode(ids)) for ids in records.caption_ids(example))
        others = {"more_captions": list(itertools.chain(*more)), "more_caption_lengths": list(map(len, more))}
        return example | {"caption": first} | (others if more else {})

    return rewritten


def _token_records(
    config: DalleConfig,
    source: File,
    crops: Iterator[_Crop],
    lengths: Counter[int],
    rewritten: Callable[[_Example], _Example],
    has_tokens: bool,
) -> Iterator[bytes]:
    read_again = records.read_records(source.path)  # opened only if the engine could not pass the records through
    for number in range(1, source.records + 1):
        own = list(itertools.islice(crops, config.crops_per_image))
        if len(own) < config.crops_per_image:
            raise Failure(f"Encoding stopped in {source.path}, at record {number:,}. Run the command again.")
        example = rewritten(records.decode_example(own[0][1] or next(read_again)))
        ids = [*example.get("caption", [b""]), *example.get("more_captions", [])]
        if not all(isinstance(token, int) and 0 <= token < config.text_vocab_size for token in ids):
            raise UserError(
                f"{source.path}, record {number:,}: `caption` must hold ids below {config.text_vocab_size:,}. "
                "Set tokenizer to the one that wrote them, or convert the files with `mesh-dalle build-dataset`."
            )
        captions: dict = {name: example[name] for name in input_fns.CAPTION_FEATURES if name in example}
        lengths.update([len(captions["caption"]), *captions.get("more_caption_lengths", [])])
        # A drawn picture would be encoded to other tokens than those that its model knows it by.
        tokens = example["tokens"] if has_tokens else np.ravel([tokens for tokens, _ in own]).tolist()
        yield records.encode_example(captions | {"tokens": tokens})


def encode(
    config: DalleConfig,
    vae: StoredVae,
    tokenizer: Tokenizer,
    split: SplitFiles,
    numbers: Sequence[int],
    folder: str,
    engine: Engine,
) -> Generator[Encoded, None, None]:
    """Yields each shard once it is written."""
    if not numbers:
        return
    job, each = engine.job_for_stored(vae.config), max(1, _PIXELS_PER_BATCH // config.dataset.size.area)
    size = job.plan.whole_batch(min(each * job.plan.devices, _LARGEST_BATCH))
    images = partial(input_fns.encoding_batches, vae.config, config, split, numbers, size)
    with (
        progress("Encoding", sum(split.files[n].records for n in numbers) * config.crops_per_image) as advance,
        closing(engine.runner(job, vae.checkpoint).predict_batches("encode", images, size)) as batches,
    ):
        crops, rewritten = _crops(batches, advance), _in_own_words(split, tokenizer)
        is_as_drawn = split.manifest and (split.manifest.image_size, 1) == (
            config.dataset.image_size,
            config.crops_per_image,
        )
        has_tokens = bool(is_as_drawn) and split.drawn_by == vae.fingerprint
        for number in numbers:
            lengths = Counter[int]()
            payloads = _token_records(config, split.files[number], crops, lengths, rewritten, has_tokens)
            yield Encoded(number, records.write_shard(folder, shard_name(split, number), payloads), lengths)
        list(batches)  # a TPU shuts its feeds down at the end of the input
