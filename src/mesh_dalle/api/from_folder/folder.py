"""The folder of `mesh-dalle train`: its two configs, its sheets, and the time that has gone into it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from mesh_dalle import storage
from mesh_dalle.config.loading import Overrides, changed, config_from, keys_in, parse_config
from mesh_dalle.config.schema import Config, DalleConfig, VaeConfig
from mesh_dalle.config.validation import suggestion
from mesh_dalle.datasets.build.workspace import JOB_FILE
from mesh_dalle.datasets.sheets import png_bytes
from mesh_dalle.errors import Damaged, UserError
from mesh_dalle.runs.info import checkpoint_folder
from mesh_dalle.storage import LOCK_FILE

_KINDS: dict[str, type[Config]] = {"vae": VaeConfig, "dalle": DalleConfig}


class JobState(BaseModel):
    minutes: float = 0  # that the steps were last counted for
    seconds: float = 0  # spent, by every command that trained here
    dataset: str = ""
    build_options: dict[str, Any] = {}  # those that were chosen for the user
    base: str | None = None  # the fingerprint of the model that is fine-tuned


def settings_of(kind: str, settings: Overrides) -> Overrides:
    """A key goes to each model that has it, unless `vae.` or `dalle.` comes before it."""
    own = type(settings)()
    for key, value in sorted(settings.items(), key=lambda pair: pair[0].partition(".")[0] in _KINDS):
        first, _, rest = key.partition(".")
        owners = [name for name, keys in _KINDS.items() if first in (name, *keys.model_fields)]
        if (rest if first in _KINDS else key) in ("model_path", "model_type", "dataset.train_path", "vae_model"):
            raise UserError(f"{settings.given_as}{key}: `train` sets that itself, from --out and the sources.")
        if not owners:
            known = [name for keys in _KINDS.values() for name in keys.model_fields]
            raise UserError(f"{settings.given_as}{key}: unknown key. {suggestion(key, known, 'Remove it.')}")
        if kind in owners:
            own[rest if first in _KINDS else key] = value
    return own


def check_settings(settings: Overrides, *, is_fine_tuning: bool) -> None:
    """Before any time is spent. Keys that do not fit each other show only once the rest are chosen."""
    for key in settings.keys() - settings_of("dalle", settings).keys() if is_fine_tuning else ():
        if not key.startswith("dalle."):
            raise UserError(f"{settings.given_as}{key} is for a VAE, and --from keeps the base's. Leave it out.")
    for kind, keys in _KINDS.items():
        own = settings_of(kind, settings)
        if wrong := {key: own[key] for key in own if key.partition(".")[0] not in keys.model_fields}:
            config_from(f"{kind}_small", type(own)(wrong))


class JobFolder:
    def __init__(self, path: str, started: float) -> None:
        """`started` is this command's start, by `time.monotonic`."""
        self.path, self.state = checkpoint_folder(path), JobState()
        if storage.exists(file := self.file(JOB_FILE)):
            try:
                self.state = JobState.model_validate(storage.read_json(file))
            except ValidationError as error:
                raise Damaged(f"{file} is damaged ({error.errors()[0]['msg']}). Restore it from a copy.") from error
        elif {*storage.names(self.path)} - {LOCK_FILE, f"{JOB_FILE}.partial"} or (
            storage.exists(self.path) and not storage.is_folder(self.path)
        ):
            raise UserError(
                f"{self.path} exists and is not a folder of `train`, so it is left alone. Choose another --out."
            )
        self.origin = started - self.state.seconds  # when it would have begun, had it never stopped

    def file(self, name: str) -> str:
        return storage.join(self.path, name)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        storage.make_folder(self.path)
        with storage.locked(self.path, f"Another `train` is running in {self.path}. Stop it, or choose another --out."):
            self.save()
            yield

    def save(self) -> None:
        storage.write_json(self.file(JOB_FILE), self.state.model_dump())

    def count_time(self) -> None:
        self.state.seconds = round(time.monotonic() - self.origin, 1)
        self.save()

    def has_config(self, kind: str) -> bool:
        return storage.exists(self.file(f"{kind}.json"))

    def write_config(self, kind: str, keys: Mapping[str, Any]) -> None:
        storage.write_json(self.file(f"{kind}.json"), keys)

    def config(self, kind: str, changes: Mapping[str, Any]) -> Config:
        """From its file, which the user may have edited. The changes are kept there, unless they are refused."""
        keys = keys_in(storage.read_bytes(path := self.file(f"{kind}.json")), path)
        config = parse_config(keys, path, changes)
        if changed(keys, changes) != keys:
            self.write_config(kind, changed(keys, changes))
        return config

    def write_sheet(self, name: str, sheet: np.ndarray) -> str:
        storage.write_bytes(path := self.file(f"{name}.png"), png_bytes(sheet))
        return path
