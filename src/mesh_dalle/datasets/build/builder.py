"""Builds a dataset, or adds to one: convert the images, settle each picture's side, write shards, then the manifest."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from mesh_dalle import storage
from mesh_dalle.datasets import records
from mesh_dalle.datasets.build import (
    beam_dataflow,
    existing,
    identity,
    images,
    shards,
    sides,
    skips,
    sources,
    summary,
    vocabulary,
)
from mesh_dalle.datasets.build.catalogue import Catalogue
from mesh_dalle.datasets.build.conversion import Converter, stored_identity
from mesh_dalle.datasets.build.local import Local
from mesh_dalle.datasets.build.settings import EVAL_FRACTION, RunOptions, Settings, Source, SourceOptions
from mesh_dalle.datasets.build.sources.rows import DUPLICATE
from mesh_dalle.datasets.build.workspace import SKIPPED_FILE, Parts, Workspace
from mesh_dalle.datasets.manifest import Manifest, Shard, Split
from mesh_dalle.datasets.splits import from_manifest
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.errors import Failure, UserError
from mesh_dalle.runtime.console import progress, say, warn

if TYPE_CHECKING:
    from mesh_dalle.datasets.build.beam_pipeline import OnBeam

_SIDES: dict[Split, int] = {"train": sides.TRAIN, "eval": sides.EVAL}


def build(
    given: Sequence[Source],
    out: str,
    options: Mapping[str, Any],
    append: bool,
    beam_flags: Sequence[str] | None,
    here: str,
) -> Manifest:
    """`options` holds those that the user gave, and `here` is where their relative paths start."""
    workspace, chosen = Workspace(out, overwrite=bool(options.get("overwrite"))), Settings.given_in(options)
    beam_dataflow.check_none_runs(out, workspace.notes)
    if (old := workspace.found if append else None) is None:
        if append:
            raise UserError(f"{out} is not a finished dataset. Build it first, without --append.")
        settings, in_force = Settings.chosen(chosen).begun_in(here), options
        images.check_background(settings.background)
    else:
        settings = existing.settings_of(out, old, chosen)
        in_force = existing.remembered(old, given, options) | dict(options)
    reading, run = (
        SourceOptions(**SourceOptions.given_in(in_force)).begun_in(here),
        RunOptions(**RunOptions.given_in(in_force)),
    )
    for source in given:
        sources.check_source(source.path, out)
    if reading.image_root is not None and not storage.is_folder(reading.located(reading.image_root)):
        raise UserError(f"--image-root: no folder {reading.image_root}.")
    recipe = asdict(settings) | {"keep_splits": reading.keep_splits is not False}
    if not append and not run.overwrite:
        existing.check(workspace, recipe)

    with _explaining_sqlite(), ExitStack() as opened:
        runner = Local(run, opened) if beam_flags is None else _on_beam(beam_flags, workspace, run)
        named = vocabulary.named(settings) if old is None else Tokenizer.load(out) if old.tokenizer else None
        pieces = sources.pieces_of(given, reading, out)
        sources.check_options(pieces, options)
        recipe |= runner.read(pieces, reading, named) | {"named_tokenizer": named and named.fingerprint}
        job = _Build(
            given,
            options,
            workspace,
            settings,
            reading,
            run,
            runner,
            named,
            old,
            existing.can_identify(pieces, old, settings),
        )
        manifest = job.start(recipe)
    summary.show(manifest, out)
    return manifest


def _on_beam(flags: Sequence[str], workspace: Workspace, run: RunOptions) -> "OnBeam":
    try:
        from mesh_dalle.datasets.build.beam_pipeline import OnBeam
    except ModuleNotFoundError as error:
        raise UserError("--beam needs Apache Beam. In the checkout, run: pip install '.[beam]'") from error
    return OnBeam(flags, workspace, run)


@contextmanager
def _explaining_sqlite() -> Iterator[None]:
    """SQLite does not say which file it could not write."""
    try:
        yield
    except sqlite3.OperationalError as error:
        tried = (os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/usr/tmp", "/tmp")
        temporary = next((folder for folder in tried if folder and os.access(folder, os.W_OK)), ".")
        raise Failure(
            f"Cannot keep the build's working files in {temporary} ({error}). Make room there, or set TMPDIR to a "
            "folder with room for the dataset. The same command then carries on."
        ) from error


@dataclass(frozen=True)
class _Build:
    given: Sequence[Source]
    options: Mapping[str, Any]
    workspace: Workspace
    settings: Settings
    reading: SourceOptions
    run: RunOptions
    runner: "Local | OnBeam"
    tokenizer: Tokenizer | None  # the one that was named, or that of `old`
    old: Manifest | None  # the dataset that is appended to
    by_source: bool

    def start(self, recipe: dict[str, Any]) -> Manifest:
        workspace, index, out = self.workspace, self.runner.index, self.workspace.folder
        if index and (workspace.found or workspace.begun()):
            self._refuse_if_too_many(index.rows, index.skipped, index.skipped_lines(), f"{out} is left as it was.")
        if index:
            self._check_template(index.all_marks, index.rows > index.skipped.total())
            recipe["eval_fraction"] = self._split_by(index.all_marks)[0]
        if self.old:
            recipe["after"] = [shard.sha256 for shard in self.old.all_shards]
        elif self.run.overwrite:
            existing.ask_before_dropping(workspace, self.given, self.run)
        elif existing.is_built(workspace, recipe):
            assert workspace.found
            say(f"{out} is already built from files of these names, sizes and dates, with these settings.")
            if workspace.begun() == recipe:  # a build was killed just after it wrote the manifest
                with workspace.claimed(recipe):
                    pass
            return workspace.found
        else:
            existing.check(workspace, recipe)

        with workspace.claimed(recipe) as parts, closing(Catalogue(self.settings)) as catalogue:
            if self.old:
                self._add_stored(self.old, catalogue)
            for name, note in self.runner.convert(parts, Converter(self.settings, self.by_source)):
                catalogue.add_part(name, note)
            try:
                fraction = self._plan(catalogue)
            except UserError:
                workspace.mark_refused()
                if index is None:  # Beam's recipe does not change when an image is mended
                    storage.remove(parts.folder)
                raise
            return self._finish(parts, catalogue, recipe | {"eval_fraction": fraction})

    def _refuse_if_too_many(self, rows: int, skipped: Mapping[str, int], lines: Iterator[bytes], then: str) -> None:
        if skips.are_too_many(rows, skipped, self.run.max_skipped):
            raise UserError(f"{skips.why_refused(rows, skipped, self.run.max_skipped, lines)}\n{then}")

    def _check_template(self, marks: int, has_rows: bool) -> None:
        if has_rows and "caption_template" in self.options and not marks & sides.TEMPLATED:
            raise UserError("--caption-template is for images without captions, and these all have some. Leave it out.")

    def _split_by(self, marks: int) -> tuple[float, bool]:
        """The share to draw, and whether names such as `test` hold rows out. One alone may be a class."""
        notes = [self.old.build, *self.old.build.get("appended", [])] if self.old else []
        is_known = self.reading.keep_splits or any(note.get("names_training") for note in notes)
        follows_names = bool(marks & sides.NAMED_EVAL and (is_known or marks & sides.NAMED_TRAIN))
        default = 0.0 if follows_names or marks & sides.HELD_OUT or self.reading.keep_splits else EVAL_FRACTION
        return default if self.settings.eval_fraction is None else self.settings.eval_fraction, follows_names

    def _add_stored(self, old: Manifest, catalogue: Catalogue) -> None:
        def known(payload: bytes) -> tuple[bytes, list[list[int]]]:
            example: dict = records.decode_example(payload)
            own = example[identity.FEATURE][0] if self.by_source else stored_identity(example["image"][0]).packed()
            return own, list(records.caption_ids(example))

        with progress("Reading the dataset", len(old.all_shards)) as advance:
            for split in filter(None, (from_manifest(self.workspace.folder, old, name) for name in old.shards)):
                for file in split.files:
                    catalogue.add_stored(file.path, split.name == "eval", map(known, records.read_records(file.path)))
                    advance(1)

    def _plan(self, catalogue: Catalogue) -> float:
        """Returns the share that was drawn. Raises a UserError if the result would be of no use."""
        out, index, is_taken = self.workspace.folder, self.runner.index, bool(self.workspace.found)
        rows, folder = index.rows if index else catalogue.counts["rows"], self.workspace.notes if is_taken else out
        if not rows:
            raise UserError(f"{self.given[0].path} holds no images and lists none.")
        if catalogue.skipped and skips.are_too_many(rows, catalogue.skipped, self.run.max_skipped):
            skips.write(folder, catalogue.skipped_lines())
        then = f"{storage.join(folder, SKIPPED_FILE)} lists the rows." + (f" {out} is as it was." if is_taken else "")
        self._refuse_if_too_many(rows, catalogue.skipped, catalogue.skipped_lines(), then)
        self._check_template(catalogue.all_marks, catalogue.has_captions)
        if self.old and catalogue.has_captions and self.tokenizer is None:
            raise UserError(
                f"{out} has no captions, and so no tokenizer. Pass --no-captions or, to keep these, give it as one "
                "more source of a new dataset."
            )
        if not self.old and not catalogue.has_captions:
            vocabulary.check_unused(self.options)
        fraction, follows_names = self._split_by(catalogue.all_marks)
        catalogue.plan(fraction, follows_names, self.tokenizer)
        if not self.old and not any(catalogue.planned(sides.TRAIN)):
            if not any(catalogue.planned(sides.EVAL)):
                raise UserError("\n".join(["No row has an image.", *skips.examples(catalogue.skipped_lines())]))
            raise UserError(
                "Every picture is held out, or has a copy that is. Add a source to train on, or pass a smaller "
                "--eval-fraction or --no-keep-splits."
            )
        return fraction

    def _finish(self, parts: Parts, catalogue: Catalogue, recipe: dict[str, Any]) -> Manifest:
        out, old, tokenizer = parts.out, self.old, self.tokenizer
        if old and catalogue.skipped.total() == catalogue.counts["rows"]:
            say(f"{out} already holds all that can be taken from these sources.")
            if set(catalogue.skipped) - {DUPLICATE}:
                warn("\n".join(["Rows skipped:", *skips.examples(catalogue.skipped_lines())]))
            return old
        if not old:
            captions = (text for picture in catalogue.planned(*_SIDES.values()) for text in picture.captions)
            tokenizer = vocabulary.fitted(tokenizer, captions, self.settings) if catalogue.has_captions else None
            if self.workspace.found:
                say(f"Replacing the dataset in {out}.")
            self.workspace.clear()
        recorder = shards.Recorder(self.settings, tokenizer.definition if tokenizer else None, self.by_source)
        written = {name: self._kept_shards(name, catalogue, recorder) for name in _SIDES}
        self._write_shards(parts, catalogue, recorder, written)

        counts = dict(sorted(catalogue.counts.items())) | {
            "rows_skipped": catalogue.skipped.total(),
            "skipped_by_reason": dict(sorted(catalogue.skipped.items(), key=lambda pair: (-pair[1], pair[0]))),
            "unknown_characters": catalogue.unknown_characters,
            "blank_images": catalogue.blank_images,
        }
        named = [(os.fsencode(source.as_given).decode(errors="replace"), source.held_out) for source in self.given]
        about = {
            "sources": [name for name, is_held_out in named if not is_held_out],
            "eval_sources": [name for name, is_held_out in named if is_held_out],
            "identities": self.by_source,
            "names_training": bool(catalogue.all_marks & sides.NAMED_TRAIN),
        }
        # An interrupted append may have listed more.
        earlier = islice(skips.read(out), old.build["rows_skipped"] if old else 0)
        skips.write(out, chain(earlier, catalogue.skipped_lines()))
        if old:
            pairs = (pair for name in _SIDES for pair in zip(written[name], old.shards[name], strict=False))
            note = about | {
                "content": recipe["content"],
                "shards_before": {name: len(old.shards[name]) for name in _SIDES},
                "replaced": {new.file: before.model_dump() for new, before in pairs if new != before},
            }
            manifest = old.model_copy(update={"shards": written, "build": existing.extended(old.build, counts, note)})
        else:
            kept = SourceOptions.given_in(self.options) | {x: y for x, y in self.options.items() if x == "max_skipped"}
            built = counts | about | {"options": kept, "recipe": recipe}
            saved = vocabulary.save(out, self.settings.tokenizer, tokenizer)
            size, transparent = self.settings.image_size, self.settings.transparent
            manifest = Manifest(image_size=size, transparent=transparent, tokenizer=saved, shards=written, build=built)
        manifest.write(out)
        if old:
            added = sum(manifest.records(name) - old.records(name) for name in _SIDES)
            recaptioned = sum(map(len, catalogue.more_captions.values()))
            say(f"Added {added:,} images, and captions to {recaptioned:,} that it had.")
        return manifest

    def _kept_shards(self, split: Split, catalogue: Catalogue, recorder: shards.Recorder) -> list[Shard]:
        """A shard that gains captions is written again under a new name, so no token cache takes it for the old one."""
        kept, out = list(self.old.shards[split]) if self.old else [], self.workspace.folder
        for position, shard in enumerate(kept):
            if captions := catalogue.more_captions.get(path := storage.join(out, shard.file)):
                name = shards.file_name(split, shards.next_number(kept))
                kept[position] = records.write_shard(out, name, recorder.with_more_captions(path, captions))
        return kept

    def _write_shards(
        self, parts: Parts, catalogue: Catalogue, recorder: shards.Recorder, written: dict[Split, list[Shard]]
    ) -> None:
        files: list[tuple[Split, str]] = []

        def left_to_do() -> Iterator[shards.Plan]:
            for split, side in _SIDES.items():
                first = shards.next_number(written[split])
                for plan in shards.plans(split, first, catalogue.planned(side), self.settings.shard_size):
                    files.append((split, plan.file))
                    if not parts.shard(plan.file):
                        yield plan

        self.runner.write(parts, recorder, left_to_do())
        for split, file in files:
            if (shard := parts.shard(file)) is None:
                raise Failure(f"{file} is not in {parts.out}, though it was written. Run the same command again.")
            written[split].append(shard)
