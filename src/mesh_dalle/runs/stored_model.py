"""A trained model on disk: a run, or an export of one. docs/guarantees.md describes the format."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from mesh_dalle import storage
from mesh_dalle.config.loading import parse_config
from mesh_dalle.config.schema import Config, DalleConfig, VaeConfig
from mesh_dalle.datasets import words
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.errors import Damaged, UserError
from mesh_dalle.runs import checkpoints, safetensors_files
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.steps.optimizer import AVERAGE_SUFFIX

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
    architecture: dict[str, Any] = {}  # as it was trained, so that an edited config is noticed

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


def _architecture_in(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a transformer's weights tell of it, for a `run.json` that does not."""
    shapes = {name.removesuffix(AVERAGE_SUFFIX): shape for name, shape in checkpoint.shapes.items()}
    if not (layers := [shape for name, shape in shapes.items() if name.endswith("/attention/q")]):
        return {}
    return {
        "n_layers": len(layers),
        "n_embd": layers[0][0],
        "n_heads": layers[0][1],
        "qk_norm": "dalle/layer_0/attention/q_norm" in shapes,
        "text_seq_len": shapes["dalle/embedding/text_position"][0],
        "image_grid": shapes["dalle/embedding/row"][0],
    }


def _no_checkpoint(folder: str) -> UserError:
    return UserError(f"{folder} has no checkpoint yet. Train it at least as far as steps_per_checkpoint.")


def check_unedited(folder: str, info: Info, config: Config, checkpoint: Checkpoint) -> None:
    if changed := differences(info.architecture or _architecture_in(checkpoint), architecture(config)):
        problem = (
            f"{storage.join(folder, CONFIG_FILE)} (here) was edited, and does not fit the weights (there). Undo that:"
        )
        raise UserError("\n  ".join([problem, *changed]))


@dataclass(frozen=True)
class StoredModel:
    folder: str
    info: Info
    config: Config
    step: int
    _weights: Checkpoint | None = None

    @classmethod
    def open(cls, path: str) -> "StoredModel":
        """A folder at its newest whole checkpoint, or one checkpoint. It reads only the weights, and them once."""
        folder, step = split_step(path)
        info = read_info(folder)
        if info is None:
            raise UserError(f"{folder} is not a mesh-dalle run or export: it has no {INFO_FILE}.")
        if not (steps := checkpoints.steps_in(folder)) and not storage.exists(storage.join(folder, CONFIG_FILE)):
            raise _no_checkpoint(folder)
        config = read_config(folder)

        def weights_of(step: int) -> Checkpoint:
            checkpoint = cls(folder, info, config, step).checkpoint
            # A trainer may delete a run's checkpoint at any time, and a bucket's is slow to read again.
            return (
                checkpoint.private_copy() if info.kind == "run" or storage.is_remote(folder) else checkpoint.verified()
            )

        weights: Checkpoint | None
        if not steps and step is None and info.kind == "export" and safetensors_files.are_in(folder):
            weights = safetensors_files.as_checkpoint(folder)
        elif step is None:
            weights = checkpoints.open_newest(folder, weights_of)
        elif step not in steps:
            raise UserError(f"{path} is missing. The folder has steps {steps}.")
        else:
            try:
                weights = weights_of(step)
            except Damaged as damage:
                raise Damaged(f"{damage} Choose another checkpoint. The folder has steps {steps}.") from damage
        if weights is None:
            raise _no_checkpoint(folder)
        check_unedited(folder, info, config, weights)
        return cls(folder, info, config, weights.step, weights)

    @property
    def checkpoint(self) -> Checkpoint:
        averaged = self.config.ema_decay > 0 and self.info.kind == "run"
        return self._weights or Checkpoint(self.folder, self.step, averaged)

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
    def words(self) -> set[str] | None:
        """Those of the captions that it was trained on, if it has the list."""
        return words.load(self.folder)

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

    def export(self, folder: str, *, as_safetensors: bool = False) -> None:
        """Writes what sampling needs. `run.json` comes last, so a folder that has it is complete."""
        storage.make_folder(folder)
        if isinstance(self.config, DalleConfig):
            self.tokenizer.save(folder)
            words.save(folder, self.words)
            self.vae.export(storage.join(folder, VAE_FOLDER), as_safetensors=as_safetensors)
        write_export(folder, self.info, self.config, self.step, self.checkpoint.weights(), as_safetensors)

    def with_config(self, config: Config) -> "StoredModel":
        return self if config == self.config else replace(self, config=config)


def write_export(
    folder: str,
    info: Info,
    config: Config,
    step: int,
    weights: Iterable[tuple[str, np.ndarray]],
    as_safetensors: bool = False,
) -> None:
    checkpoints.keep_only(folder, [])  # what an earlier attempt left
    if as_safetensors:
        safetensors_files.write(folder, step, weights)
    else:
        checkpoints.write(Checkpoint(folder, step), weights)
        checkpoints.keep_only(folder, [step])
    storage.write_json(storage.join(folder, CONFIG_FILE), config.to_json())
    info.model_copy(update={"kind": "export", "architecture": architecture(config)}).write(folder)
