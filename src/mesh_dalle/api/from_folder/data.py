"""From the sources of `train` to a dataset, with the build options that its user left out."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mesh_dalle import storage
from mesh_dalle.api.datasets import build_dataset
from mesh_dalle.config.arguments import listed
from mesh_dalle.config.extent import Spelt
from mesh_dalle.datasets.build.preview import Preview, preview
from mesh_dalle.datasets.build.settings import EVAL_FRACTION, RunOptions, Settings, Source, SourceOptions
from mesh_dalle.datasets.manifest import Manifest, read_manifest
from mesh_dalle.datasets.splits import FEWEST_TRUSTED
from mesh_dalle.errors import UserError
from mesh_dalle.runs.stored_model import StoredDalle
from mesh_dalle.runtime.console import muted


@dataclass
class Material:
    paths: list[str]
    options: Mapping[str, Any]  # the keywords of `build_dataset` that the user gave
    out: str  # for the dataset

    def __post_init__(self) -> None:
        if not self.paths:
            raise UserError("No sources are given. Name one first, such as a folder of captioned images.")
        settings = Settings(**Settings.given_in({"image_size": 1, **self.options}))
        self.options = {**self.options, **({"image_size": settings.image_size} if "image_size" in self.options else {})}
        RunOptions(**RunOptions.given_in(self.options))

    @cached_property
    def built(self) -> Manifest | None:
        """If the one source is a dataset that can be trained on as it is."""
        folder = storage.absolute(self.paths[0])
        is_alone = len(self.paths) == 1 and self.options.keys() <= {"image_size"} and storage.is_folder(folder)
        return found if is_alone and (found := read_manifest(folder)) and found.kind == "images" else None

    @cached_property
    def preview(self) -> Preview:
        if found := self.built:
            return Preview(found.records("train"), bool(found.tokenizer), min(found.size), are_cut_outs=False)
        columns = {"caption_columns": listed(self.options.get("caption_column", ())) or None}
        reading = SourceOptions(**SourceOptions.given_in({**self.options, **columns})).begun_in(os.getcwd())
        with muted():  # the build says it all again
            return preview([Source(storage.absolute(path), False, path) for path in self.paths], reading, self.out)

    def check_captions(self) -> None:
        if not self.preview.has_captions:
            folder = next(filter(os.path.isdir, self.paths), "FOLDER")
            command = shlex.join(["mesh-dalle", "caption", folder, "--out", os.path.join(folder, "captions.jsonl")])
            raise UserError(
                "These pictures have no captions, and the model learns from those. Get some in one of these ways:\n"
                f"  Have a model write them: {command}\n"
                "  Take them from names: add --caption-template '{name}', or --caption-template 'a {folder}'\n"
                "  Write each in a .txt file with its picture's name, or give your list of captions as the source."
            )

    def _split(self) -> dict[str, Any]:
        return {"eval_fraction": 0} if self.preview.pictures * EVAL_FRACTION < FEWEST_TRUSTED else {}

    def options_for(self, image_size: Spelt) -> dict[str, Any]:
        return {"image_size": image_size, "fit": "pad" if self.preview.are_cut_outs else "crop"} | self._split()

    def options_of(self, base: StoredDalle) -> dict[str, Any]:
        """Its size, its preparation and its words."""
        for name in self.options.keys() & {"image_size", "fit", "resample", "transparent", "background", "tokenizer"}:
            raise UserError(f"--from takes its --{name.replace('_', '-')} from the model. Leave that out.")
        is_transparent = base.config.n_channels == 4
        words = {"tokenizer": base.folder, "add_words": base.tokenizer.can_grow and not base.config.text_encoder}
        return {
            "image_size": base.vae.config.dataset.image_size,
            **base.preparation.model_dump(exclude={"background"} if is_transparent else None),
            **({"transparent": True} if is_transparent else {}),
            **words,
            **self._split(),
        }

    def build(self, chosen: Mapping[str, Any]) -> str:
        """Returns the dataset's folder. A dataset that is already there is checked against its sources."""
        if self.built and "tokenizer" not in chosen:
            return storage.absolute(self.paths[0])
        return build_dataset(self.paths, self.out, **{**chosen, **self.options}).folder
