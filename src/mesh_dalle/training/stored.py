"""A trained model on disk: a run, or an export of one. docs/guarantees.md describes the format."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from mesh_dalle import storage
from mesh_dalle.config.loading import parse_config
from mesh_dalle.config.schema import Config, DalleConfig, VaeConfig
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.errors import UserError
from mesh_dalle.training import checkpoints
from mesh_dalle.training.checkpoints import Checkpoint

FORMAT_VERSION = 1
INFO_FILE, CONFIG_FILE, VAE_FOLDER = "run.json", "config.json", "vae"


class Info(BaseModel):
    """`run.json`, which also marks a folder as ours."""

    format: Literal["mesh-dalle"]
    format_version: int
    kind: Literal["run", "export"]
    run_id: str  # an export keeps its run's
    dataset_fingerprint: str
    tokenizer_fingerprint: str | None = None
    vae_fingerprint: str | None = None

    def write(self, folder: str) -> None:
        storage.write_json(storage.join(folder, INFO_FILE), self.model_dump())


def read_info(folder: str) -> Info | None:
    path = storage.join(folder, INFO_FILE)
    content = storage.read_json(path) if storage.exists(path) else None
    if not isinstance(content, dict) or content.get("format") != "mesh-dalle":
        return None
    if content.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{path} has format version {content.get('format_version')}. Upgrade mesh-dalle to read it.")
    try:
        return Info.model_validate(content)
    except ValidationError as error:
        raise UserError(f"{path} is damaged ({error.errors()[0]['msg']}). Restore it from a copy.") from error


def read_config(folder: str) -> Config:
    path = storage.join(folder, CONFIG_FILE)
    return parse_config(storage.read_json(path), path)


def checkpoint_folder(path: str) -> str:
    """`path`, made absolute. TensorFlow reads a checkpoint's path as a pattern, and would not find its own files."""
    folder = storage.absolute(path)
    if re.search(r"[*?[\\]", folder):
        raise UserError(f"TensorFlow cannot keep checkpoints under {folder}. Choose a path without * ? [ or \\.")
    return folder


def split_step(path: str) -> tuple[str, int | None]:
    """The folder, and the step if `path` names one checkpoint, such as FOLDER/model.ckpt-1000."""
    one = re.fullmatch(r"(.*)/model\.ckpt-(\d+)", storage.absolute(path))
    return (checkpoint_folder(one[1]), int(one[2])) if one else (checkpoint_folder(path), None)


def architecture(config: Config) -> dict[str, Any]:
    keys = config.flat() | ({"attention": config.attention_kinds} if isinstance(config, DalleConfig) else {})
    return {"model_type": config.model_type} | {key: keys[key] for key in config.ARCHITECTURE}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [f"{k}: {json.dumps(old[k])} there, {json.dumps(new[k])} here" for k in new if old.get(k, new[k]) != new[k]]


@dataclass(frozen=True)
class StoredModel:
    folder: str
    info: Info
    config: Config
    step: int

    @classmethod
    def open(cls, path: str) -> "StoredModel":
        """A folder at its newest whole checkpoint, or one checkpoint."""
        folder, step = split_step(path)
        info = read_info(folder)
        if info is None:
            raise UserError(f"{folder} is not a mesh-dalle run or export: it has no {INFO_FILE}.")
        if step is None:
            step = checkpoints.newest_whole(folder)
        elif not Checkpoint(folder, step).is_whole():
            raise UserError(f"{path} is missing or damaged. The folder has steps {checkpoints.steps_in(folder)}.")
        if step is None:
            raise UserError(f"{folder} has no checkpoint yet. Train it at least as far as steps_per_checkpoint.")
        return cls(folder, info, read_config(folder), step)

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.folder, self.step, averaged=self.config.ema_decay > 0 and self.info.kind == "run")

    @cached_property
    def fingerprint(self) -> str:
        """Of the weights that it is used with. An export has its run's."""
        digest = hashlib.sha256()
        for name, weight in self.checkpoint.weights():
            digest.update(name.encode())
            digest.update(weight.tobytes())
        return digest.hexdigest()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.folder)
        if tokenizer.fingerprint != self.info.tokenizer_fingerprint:
            raise UserError(f"The tokenizer in {self.folder} is not the one it was trained with. Put that one back.")
        return tokenizer

    @cached_property
    def vae(self) -> "StoredModel":
        """The VAE that a transformer's tokens mean something in; a VAE's is itself."""
        if isinstance(self.config, VaeConfig):
            return self
        vae = StoredModel.open(storage.join(self.folder, VAE_FOLDER))
        if vae.fingerprint != self.info.vae_fingerprint:
            raise UserError(f"{vae.folder} is not the VAE that {self.folder} was trained with. Put that one back.")
        return vae

    @property
    def vae_config(self) -> VaeConfig:
        assert isinstance(self.vae.config, VaeConfig)
        return self.vae.config

    def export(self, folder: str) -> None:
        """Writes what sampling needs. `run.json` comes last, so a folder that has it is complete."""
        storage.make_folder(folder)
        if isinstance(self.config, DalleConfig):
            self.tokenizer.save(folder)
            self.vae.export(storage.join(folder, VAE_FOLDER))
        checkpoints.write(folder, self.step, dict(self.checkpoint.weights()))
        storage.write_json(storage.join(folder, CONFIG_FILE), self.config.to_json())
        self.info.model_copy(update={"kind": "export"}).write(folder)
