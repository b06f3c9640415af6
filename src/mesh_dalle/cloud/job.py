"""What `run` trains: checked before anything is rented, then packed for the TPU VM."""

import hashlib
import io
import json
import os
import re
import tarfile
from contextlib import suppress
from dataclasses import dataclass

from mesh_dalle.accelerators import parse_accelerator
from mesh_dalle.cloud import gcloud, package
from mesh_dalle.config.loading import fit_to_vae, vae_config_of
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.config.schema import Config, DalleConfig
from mesh_dalle.console import warn
from mesh_dalle.errors import UserError

CONFIG_FILE, VAE_FILE, REQUIREMENTS_FILE = "config.json", "vae.json", "requirements.txt"
_BUCKET = re.compile(r"gs://[^/]+")


@dataclass(frozen=True)
class Job:
    config: Config
    configs: dict[str, bytes]  # by file name. The user's text travels in these, so no shell ever sees it.
    needed: dict[str, str]  # what has to exist already, by config key

    @classmethod
    def of(cls, config: Config) -> "Job":
        inputs = {key: config.flat()[key] for key in ("dataset.train_path", "dataset.eval_path", "init_from")}
        outputs: dict[str, str | None] = {"model_path": config.model_path}
        configs = {CONFIG_FILE: config.to_json()}
        if isinstance(config, DalleConfig):
            outputs["token_cache"] = config.token_cache
            if config.tokenizer and (os.path.exists(config.tokenizer) or re.match("[/.~]|gs://", config.tokenizer)):
                inputs["tokenizer"] = config.tokenizer
            vae = vae_config_of(config)
            if config.vae_checkpoint_path:  # a folder, or the prefix of a checkpoint's files
                inputs["vae_checkpoint_path"] = config.vae_checkpoint_path
            if vae is None:
                inputs["vae_model"] = config.vae_model
            else:
                if not config.vae_checkpoint_path:
                    inputs[f"model_path of {config.vae_model}"] = vae.model_path
                configs[CONFIG_FILE]["vae_model"] = VAE_FILE
                configs[VAE_FILE] = vae.to_json()
                config = fit_to_vae(config, vae)

        local = [f"{key} is {path}" for key, path in (outputs | inputs).items() if path and not _BUCKET.match(path)]
        if local:
            remedy = (
                "A preemption erases the TPU VM's disk. Copy these to a bucket, and give paths that start with gs://"
            )
            raise UserError("\n  ".join([f"{remedy}BUCKET/", *local]))
        needed = {key: path for key, path in inputs.items() if path}
        if "vae_checkpoint_path" in needed:
            needed["vae_checkpoint_path"] += "*"
        needed |= {key: "/".join(path.split("/")[:3]) for key, path in outputs.items() if path}  # the bucket
        return cls(config, {name: json.dumps(keys, indent=2).encode() for name, keys in configs.items()}, needed)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self.configs.values())).hexdigest()[:16]

    def check_mesh(self, accelerator: str) -> None:
        for warning in choose_mesh(self.config, parse_accelerator(accelerator).devices).warnings:
            warn(warning)

    def listings(self) -> dict[str, list[str]]:
        """The first tells whether the run has started."""
        paths = {"run": f"{self.config.model_path.rstrip('/')}/config.json", **self.needed}
        return {key: ["gcloud", "storage", "ls", path] for key, path in paths.items()}

    def check_storage(self) -> None:
        """Finds a mistyped path, or a gcloud that is not logged in, while that is still free."""
        for key, path in self.needed.items():
            if not re.fullmatch(r"[-a-z0-9_.]+", bucket := path.split("/")[2]):
                raise UserError(f"{key} is in {bucket!r}, which cannot be a bucket's name. Put in your own bucket.")
        gcloud.require()
        listings = self.listings()
        with suppress(gcloud.GcloudFailed):
            gcloud.call(listings.pop("run"), timeout=60)
            return  # a run that has started may outlive the VAE and the run that it started from
        for key, command in listings.items():
            try:
                gcloud.call(command, timeout=60)
            except gcloud.GcloudFailed as failure:
                # The TPU's service account may read what the user cannot, and a long listing is not a missing one.
                if not re.search("does not have permission|gave no answer", str(failure)):
                    raise UserError(f"{key}: cannot find {command[-1]}. {failure}") from failure
                warn(f"{key}: could not check {command[-1]}. {failure}")

    def archive(self) -> bytes:
        files = {**package.files(), **self.configs, REQUIREMENTS_FILE: "\n".join(package.requirements()).encode()}
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        return buffer.getvalue()
