"""`manifest.json`: what a finished dataset or token cache holds. It is written last, so it also marks the end."""

import operator
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from mesh_dalle import storage
from mesh_dalle.config.extent import Extent, Sides
from mesh_dalle.errors import Damaged, UserError

FORMAT_VERSIONS = (1, 2)  # 2 is for pictures that are not square, or transparent, or resampled by their nearest pixel
FILE_NAME = "manifest.json"
REBUILD = "run its build-dataset command again with --overwrite"

Split = Literal["train", "eval"]


class Shard(BaseModel):
    file: str  # relative to the manifest
    records: int
    bytes: int
    sha256: str


class TokenizerInfo(BaseModel):
    name: str
    vocab_size: int  # with the padding token, which is the last id
    fingerprint: str


class Manifest(BaseModel):
    format_version: int = 1
    kind: Literal["images", "tokens"] = "images"
    image_size: Sides
    transparent: bool = Field(False, exclude_if=operator.not_)
    tokenizer: TokenizerInfo | None  # None for images without captions
    shards: dict[Split, list[Shard]]
    vae_fingerprint: str | None = None  # of the tokens, in a token cache or among images that a model drew
    build: dict[str, Any] = {}  # settings and counts

    @property
    def size(self) -> Extent:
        return Extent.of(self.image_size)

    @property
    def is_pixel_art(self) -> bool:
        return bool(self.build.get("recipe", {}).get("resample") == "nearest")

    @property
    def all_shards(self) -> list[Shard]:
        return [shard for split in self.shards.values() for shard in split]

    @property
    def has_identities(self) -> bool:
        """Whether every record says which picture it was made from. Those of earlier releases do not."""
        return all(note.get("identities") for note in (self.build, *self.build.get("appended", [])))

    def records(self, split: Split) -> int:
        return sum(shard.records for shard in self.shards.get(split, []))

    def write(self, folder: str) -> None:
        version = 2 if self.transparent or self.is_pixel_art or not self.size.is_square else 1
        storage.write_json(storage.join(folder, FILE_NAME), self.model_dump() | {"format_version": version})


def read_manifest(folder: str) -> Manifest | None:
    path = storage.join(folder, FILE_NAME)
    if not storage.exists(path):
        return None
    try:
        content = storage.read_json(path)
    except Damaged as error:
        raise Damaged(f"{path} is damaged ({error.__cause__}). Copy it again, or {REBUILD}.") from error
    if not isinstance(content, dict) or "format_version" not in content:
        return None  # another tool's file of the same name
    if content["format_version"] not in FORMAT_VERSIONS:
        raise UserError(f"{path} has format version {content['format_version']}. Upgrade mesh-dalle to read it.")
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise Damaged(f"{path} is damaged ({error.errors()[0]['msg']}). Copy it again, or {REBUILD}.") from error
