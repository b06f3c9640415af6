"""`run.json`, which marks a folder as a run or an export, and says what its weights were trained on."""

import re
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from mesh_dalle import storage
from mesh_dalle.config.schema import Config
from mesh_dalle.datasets.manifest import Manifest
from mesh_dalle.errors import UserError
from mesh_dalle.runs import hub

INFO_FILE = "run.json"
FORMAT_VERSIONS = (1, 2, 3)


class Preparation(BaseModel):
    """How `build-dataset` brought the training pictures to their size."""

    fit: Literal["crop", "pad"] = "crop"
    background: str = "white"
    resample: Literal["smooth", "nearest"] = Field("smooth", exclude_if=lambda value: value == "smooth")

    @classmethod
    def of(cls, manifest: Manifest | None) -> "Preparation":
        """Data with no manifest is cropped as it is read."""
        return cls.model_validate(manifest.build.get("recipe", {}) if manifest else {})


class Info(BaseModel):
    format: Literal["mesh-dalle"] = "mesh-dalle"
    format_version: int = 1
    kind: Literal["run", "export"]
    run_id: str  # an export keeps its run's
    dataset_fingerprint: str
    tokenizer_fingerprint: str | None = None
    vae_fingerprint: str | None = None
    architecture: dict[str, Any] = {}  # as it was trained, so that an edited config is noticed
    preparation: Preparation | None = None
    derived_keys: list[str] | None = None  # those of config.json that were not typed, but worked out from other keys

    def write(self, folder: str) -> None:
        storage.write_json(storage.join(folder, INFO_FILE), self.model_dump())


def format_version(config: Config, preparation: Preparation, *, hides_words: bool = False) -> int:
    """The first whose readers understand this model."""
    is_plain = config.dataset.size.is_square and config.n_channels < 4 and preparation.resample == "smooth"
    return 3 if not is_plain or "infill" in config.to_json() else 2 if hides_words else 1


def read_info(folder: str) -> Info | None:
    path = storage.join(folder, INFO_FILE)
    content = storage.read_json(path) if storage.exists(path) else None
    if not isinstance(content, dict) or content.get("format") != "mesh-dalle":
        return None
    if content.get("format_version") not in FORMAT_VERSIONS:
        raise UserError(f"{path} has format version {content.get('format_version')}. Upgrade mesh-dalle to read it.")
    try:
        return Info.model_validate(content)
    except ValidationError as error:
        raise UserError(f"{path} is damaged ({error.errors()[0]['msg']}). Restore it from a copy.") from error


def checkpoint_folder(path: str) -> str:
    """`path`, made absolute. TensorFlow reads a checkpoint's path as a pattern, and would not find its own files."""
    folder = storage.absolute(path)
    if re.search(r"[*?[\\]", folder):
        raise UserError(f"TensorFlow cannot keep checkpoints under {folder}. Choose a path without * ? [ or \\.")
    return folder


def model_folder(path: str, kind: str = "dalle") -> str:
    """The run or export that a user means: one on the Hub, or the model of that kind in a folder of `train`."""
    if path.startswith(hub.PREFIX):
        if not (info := read_info(folder := hub.fetch(path))) or info.kind != "export":
            raise UserError(f"{path} is not a mesh-dalle export. Upload a folder that `mesh-dalle export` wrote.")
        return folder
    inner = storage.join(folder := storage.absolute(path), kind)
    is_outer = not storage.exists(storage.join(folder, INFO_FILE)) and storage.exists(storage.join(inner, INFO_FILE))
    return inner if is_outer else folder


def split_step(path: str) -> tuple[str, int | None]:
    """The model's folder, and the step if `path` names one checkpoint, such as FOLDER/model.ckpt-1000."""
    one = re.fullmatch(r"(.*)/model\.ckpt-(\d+)", storage.absolute(path))
    return checkpoint_folder(model_folder(one[1] if one else path)), int(one[2]) if one else None
