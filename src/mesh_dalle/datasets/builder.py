"""Builds a dataset: index the rows, fit the tokenizer, convert the shuffled images part by part, then the manifest."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import chain, islice
from typing import Any, TypeVar

from mesh_dalle import storage
from mesh_dalle.console import progress, say
from mesh_dalle.datasets import images, records
from mesh_dalle.datasets.conversion import Converter, Record, convert
from mesh_dalle.datasets.index import Index
from mesh_dalle.datasets.manifest import Manifest, Shard, TokenizerInfo
from mesh_dalle.datasets.settings import RunOptions, Settings, SourceOptions
from mesh_dalle.datasets.sources import check_source, read_source
from mesh_dalle.datasets.sources.rows import Problem, Row
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.datasets.workspace import SKIPPED_FILE, Part, Workspace
from mesh_dalle.errors import UserError

SHARD_BYTES = 60 << 20  # training holds several shards in memory to shuffle them
TOKENIZER_CAPTIONS = 1_000_000

T = TypeVar("T")


def build(sources: Sequence[str], out: str, settings: Settings, reading: SourceOptions, run: RunOptions) -> Manifest:
    for source in sources:
        check_source(source)
    background = images.parse_colour(settings.background)
    workspace, recipe = Workspace(out), asdict(settings)
    if not run.overwrite:
        workspace.check(recipe)
    tokenizer = _named_tokenizer(settings)

    with closing(Index(_rows(sources, reading), settings.seed)) as index:
        if not index.has_captions():
            tokenizer = None
        elif tokenizer is None:
            captions = (caption for entry in index.entries() for caption in entry.captions)
            tokenizer = Tokenizer.train(islice(captions, TOKENIZER_CAPTIONS), settings.vocab_size)
        recipe["content"] = f"{index.digest}:{tokenizer.fingerprint}" if tokenizer else index.digest
        if finished := workspace.finished(recipe):
            workspace.tidy()
            say(f"{out} is already built from these sources and settings.")
            return finished
        if _too_many_skipped(index, run.max_skipped) and workspace.has_work():
            raise UserError(f"{_why_refused(index, run.max_skipped)}\n{out} is left as it was.")
        if not run.overwrite:
            workspace.check(recipe)

        with workspace.claimed(recipe):
            parts = _write_parts(workspace, index, Converter(settings, background, tokenizer), run)
            _write_skipped(out, index)
            train = [part.train for part in parts if part.train]
            if _too_many_skipped(index, run.max_skipped):
                workspace.mark_refused()
                listed = storage.join(out, SKIPPED_FILE)
                raise UserError(f"{_why_refused(index, run.max_skipped)}\n{listed} lists the rows.")
            if not train:
                workspace.mark_refused()
                raise UserError("Every image fell in the eval split. Pass a smaller --eval-fraction, or 0.")
            manifest = Manifest(
                image_size=settings.image_size,
                tokenizer=_save_tokenizer(out, settings.tokenizer, tokenizer) if tokenizer else None,
                shards={"train": train, "eval": _write_eval_shards(workspace, len(parts), settings.shard_size)},
                build={**index.counts(), "sources": list(map(_printable, sources)), "recipe": recipe},
            )
            manifest.write(out)
    workspace.tidy()
    return manifest


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _rows(sources: Sequence[str], reading: SourceOptions) -> Iterator[Row]:
    with progress("Reading rows", None) as advance:
        for source in sources:
            for row in read_source(source, reading):
                yield row
                advance(1)


def _named_tokenizer(settings: Settings) -> Tokenizer | None:
    if settings.tokenizer == "bpe":
        return None
    tokenizer = Tokenizer.named(settings.tokenizer)
    if settings.bpe_dropout and not tokenizer.is_bpe:
        raise UserError(f"--bpe-dropout needs a BPE tokenizer, and {settings.tokenizer} is not one. Use bpe or gpt2.")
    return tokenizer


def _save_tokenizer(out: str, name: str, tokenizer: Tokenizer) -> TokenizerInfo:
    tokenizer.save(out)
    return TokenizerInfo(name=name, vocab_size=tokenizer.vocab_size, fingerprint=tokenizer.fingerprint)


def _default_workers(index: Index) -> int:
    if index.images < 2000 and index.image_bytes < 20 << 20:  # done about as soon as workers could start
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _shardfuls(items: Iterator[T], most: int, size: Callable[[T], int]) -> Iterator[Iterator[T]]:
    """Cuts a stream into runs of at most `most` items and about SHARD_BYTES. Finish each run before the next."""

    def run_from(first: T) -> Iterator[T]:
        total = 0
        for item in chain([first], islice(items, most - 1)):
            yield item
            total += size(item)
            if total >= SHARD_BYTES:
                return

    return map(run_from, items)


def _write_parts(workspace: Workspace, index: Index, converter: Converter, run: RunOptions) -> list[Part]:
    """Carries on from the last part done, and stops early once too many rows are skipped."""
    parts = list(workspace.parts())
    for failure in chain.from_iterable(part.failures for part in parts):
        index.skip_image(*failure)
    done, shards = sum(part.images for part in parts), sum(part.train is not None for part in parts)
    if _too_many_skipped(index, run.max_skipped):
        return parts
    if done:
        say(f"Resuming after {done:,} of {index.images:,} images.")
    results = convert(converter, index.entries(after=done), run.workers or _default_workers(index))
    with closing(results), progress("Converting images", index.images, done) as advance:
        numbered = enumerate(results, done + 1)
        for results_of_part in _shardfuls(numbered, converter.settings.shard_size, _payload_bytes):
            part = _write_part(workspace, len(parts), f"train-{shards:05d}.tfrecords", results_of_part, advance)
            parts.append(part)
            shards += part.train is not None
            for failure in part.failures:
                index.skip_image(*failure)
            if _too_many_skipped(index, run.max_skipped):
                break
    return parts


def _payload_bytes(numbered: tuple[int, Record | Problem]) -> int:
    return len(numbered[1].payload) if isinstance(numbered[1], Record) else 0


def _write_part(
    workspace: Workspace,
    number: int,
    name: str,
    results: Iterator[tuple[int, Record | Problem]],
    advance: Callable[[int], None],
) -> Part:
    part, held_out = Part(), []

    def training_payloads() -> Iterator[bytes]:
        for position, result in results:
            part.images += 1
            advance(1)
            if isinstance(result, Problem):
                part.failures.append((position, *result))
            elif result.held_out:
                held_out.append(result.payload)
            else:
                yield result.payload

    payloads = training_payloads()
    if first := next(payloads, None):
        part.train = records.write_shard(workspace.folder, name, chain([first], payloads))
    records.write_shard(workspace.notes, f"{number:05d}.eval", held_out)
    workspace.add_part(number, part)
    return part


def _write_eval_shards(workspace: Workspace, parts: int, shard_size: int) -> list[Shard]:
    """Gathers each part's few eval records into full shards."""
    pieces = (storage.join(workspace.notes, f"{number:05d}.eval") for number in range(parts))
    runs = _shardfuls(chain.from_iterable(map(records.read_records, pieces)), shard_size, len)
    return [records.write_shard(workspace.folder, f"eval-{n:05d}.tfrecords", run) for n, run in enumerate(runs)]


def _write_skipped(out: str, index: Index) -> None:
    with storage.writing(storage.join(out, SKIPPED_FILE)) as file:
        for row in index.skipped_rows():
            file.write(f"{json.dumps(row, ensure_ascii=False)}\n".encode(errors="backslashreplace"))


def _too_many_skipped(index: Index, max_skipped: float) -> bool:
    return index.skipped == index.rows or index.skipped / index.rows > max_skipped


def _why_refused(index: Index, max_skipped: float) -> str:
    examples: dict[str, dict[str, Any]] = {}
    for row in index.skipped_rows():
        examples.setdefault(row["reason"], row)
    lines = [f"{index.skipped:,} of {index.rows:,} rows cannot be used:"]
    for reason, count in index.counts()["skipped_by_reason"].items():
        row = examples[reason]
        where = [row["source"], row["line"] and f"line {row['line']}", row["image"] and repr(row["image"][:200])]
        lines.append(f"  {count:,} {reason}, such as {', '.join(filter(None, where))}: {row['detail']}")
    if index.skipped < index.rows:
        lines.append(f"That is over --max-skipped {max_skipped:g}. Mend them, or raise it to build without them.")
    return "\n".join(lines)
