"""`mesh_dalle.build_dataset`."""

import os
from dataclasses import dataclass, fields
from typing import Annotated, Any

from mesh_dalle import storage
from mesh_dalle.config.arguments import Path, Paths, Switch, Texts, listed, public
from mesh_dalle.config.extent import Spelt
from mesh_dalle.config.validation import must_be, plain
from mesh_dalle.datasets.build.settings import RunOptions, Settings, Source, SourceOptions, StoredSize
from mesh_dalle.errors import UserError
from mesh_dalle.runs import export_folder
from mesh_dalle.runs.info import model_folder

# The keywords that go to the builder's settings, which are the names of their flags.
OPTIONS = dict.fromkeys(field.name for kind in (SourceOptions, Settings, RunOptions) for field in fields(kind))
del OPTIONS["caption_columns"]


@dataclass(frozen=True)
class Dataset:
    """A built dataset. It is taken wherever its folder is."""

    folder: str
    image_size: Spelt
    train_images: int
    eval_images: int
    skipped_rows: int

    def __fspath__(self) -> str:
        return self.folder


@public(*OPTIONS)
def build_dataset(
    sources: Paths,
    out: Path,
    image_size: StoredSize | None = None,
    *,
    eval_source: Paths = (),
    caption_column: Texts = (),
    append: Switch = False,
    beam: Annotated[bool | Texts, must_be("True, False or a list of Beam's flags")] = False,
    **options: Any,
) -> Dataset:
    """`mesh-dalle build-dataset`, with a keyword for each flag. `beam` is True, or a list of Beam's own flags."""
    train, held_out = listed(sources), listed(eval_source)
    given = [Source(storage.absolute(x), side, x) for side, paths in ((False, train), (True, held_out)) for x in paths]
    out, here = storage.absolute(os.fspath(out)), os.getcwd()
    beam_flags = None if beam is False else [] if beam is True else listed(beam)
    options = plain(options) | {"image_size": image_size, "caption_columns": listed(caption_column) or None}
    options = {name: value for name, value in options.items() if value is not None}

    if not (given if append else train):
        raise UserError("No sources are given. Name one first, such as a folder of images.")
    if append and (beam_flags is not None or options.get("overwrite")):
        raise UserError("--append goes with neither --beam nor --overwrite. Leave one out.")
    if not append and image_size is None:
        raise UserError("--image-size is required, such as --image-size 256.")
    if isinstance(tokenizer := options.get("tokenizer"), str) and tokenizer and tokenizer != "bpe":
        inner = model_folder(tokenizer)
        options["tokenizer"] = tokenizer = tokenizer if inner == storage.absolute(tokenizer) else inner
    if isinstance(tokenizer, str) and storage.is_folder(tokenizer):
        export_folder.check_outside(tokenizer, out)
    from mesh_dalle.datasets.build import builder  # only now that every path is settled, since this takes a while

    manifest = builder.build(given, out, options, append, beam_flags, here)
    counts = manifest.records("train"), manifest.records("eval"), manifest.build["rows_skipped"]
    return Dataset(out, manifest.image_size, *counts)
