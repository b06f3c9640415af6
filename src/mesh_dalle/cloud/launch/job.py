"""What `run` trains: checked before anything is rented, then packed for the TPU VM."""

import hashlib
import io
import json
import os
import re
import shlex
import tarfile
from dataclasses import dataclass, field

from mesh_dalle.cloud.launch import package
from mesh_dalle.cloud.service import gcloud
from mesh_dalle.cloud.service.order import Order, parse_tpu
from mesh_dalle.config import memory, trackers
from mesh_dalle.config.loading import fit_to_vae, resized_for, vae_config_of
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.config.schema import Config, DalleConfig
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.console import warn

CONFIG_FILE, VAE_FILE, REQUIREMENTS_FILE = "config.json", "vae.json", "requirements.txt"
VARIABLES_FILE = "variables.sh"  # keys travel in this, so that no command line or log shows them
_BUCKET = re.compile(r"gs://[^/]+")


def bucket_of(path: str) -> str:
    return "/".join(path.split("/")[:3])


def _is_a_path(name: str) -> bool:
    """As opposed to a name on the Hugging Face Hub."""
    return os.path.exists(name) or name.startswith(("/", ".", "~", "gs://"))


@dataclass(frozen=True)
class Submission:
    config: Config
    configs: dict[str, bytes]  # by file name. The user's text travels in these, so no shell ever sees it.
    needed: dict[str, str]  # what has to exist already, by config key
    hub_models: dict[str, str]  # what a new run fetches, by config key
    variables: dict[str, str] = field(repr=False)  # for the trainer's environment

    @classmethod
    def of(cls, config: Config) -> "Submission":
        inputs = {"dataset.train_path": config.dataset.train_path, "dataset.eval_path": config.dataset.eval_path}
        inputs |= config.dataset.mixed_paths | {"init_from": config.init_from}
        outputs: dict[str, str | None] = {"model_path": config.model_path}
        configs, hub_models = {CONFIG_FILE: config.to_json()}, dict[str, str]()
        if isinstance(config, DalleConfig):
            outputs["token_cache"] = config.token_cache
            if config.tokenizer:
                (inputs if _is_a_path(config.tokenizer) else hub_models)["tokenizer"] = config.tokenizer
            if config.text_encoder and not config.init_from:  # which holds the encoder
                hub_models["text_encoder"] = config.text_encoder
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
                config = fit_to_vae(config, resized_for(config, vae))
        elif config.perceptual_weight:
            hub_models["perceptual_model"] = config.perceptual_model

        for key in [key for key, path in inputs.items() if path and path.startswith("hf://")]:
            hub_models[key] = "/".join(re.split("[/@]", inputs.pop(key) or "")[2:4])
        for key, name in hub_models.items():
            if _is_a_path(name):
                raise UserError(f"{key} is {name}, which the TPU VM cannot read. Give the model's Hugging Face name.")
        local = [f"{key} is {path}" for key, path in (outputs | inputs).items() if path and not _BUCKET.match(path)]
        if local:
            remedy = "A preemption erases the TPU VM's disk. Copy these to a bucket, and give their gs:// paths:"
            raise UserError("\n  ".join([remedy, *local]))
        needed = {key: path for key, path in inputs.items() if path}
        if "vae_checkpoint_path" in needed:
            needed["vae_checkpoint_path"] += "*"
        needed |= {key: bucket_of(path) for key, path in outputs.items() if path}
        files = {name: json.dumps(keys, indent=2).encode() for name, keys in configs.items()}
        return cls(config, files, needed, hub_models, trackers.variables_for_a_vm(config.trackers))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self.configs.values())).hexdigest()[:16]

    def check_fits(self, order: Order) -> None:
        """Sizes that only the data can tell count as 0, which keeps the bound a true one."""
        order.check_can_train()
        name = order.accelerator
        accelerator = parse_tpu(name)
        plan, capacity = choose_mesh(self.config, accelerator.devices), accelerator.generation.memory_bytes
        memory.check_fits(self.config, plan, memory.memory(self.config, plan), capacity, f"each device of a {name}")
        for warning in plan.warnings:
            warn(warning)

    def ending(self, worker: int) -> str:
        """Where a worker leaves its trainer's status and log. Beside the run's folder, which may be someone else's."""
        run = self.config.model_path.rstrip("/")
        return f"{run}{'/' if _BUCKET.fullmatch(run) else '.'}worker-{worker}.log"  # beside a bucket is another bucket

    def in_run(self, name: str) -> str:
        return f"{self.config.model_path.rstrip('/')}/{name}"

    def finish_checks(self) -> list[list[str]]:
        last = self.in_run(f"model.ckpt-{self.config.train_steps}.index")
        return [["gcloud", "storage", "ls", last], ["gcloud", "storage", "cat", self.ending(0)]]

    def is_finished(self) -> bool:
        """Whether the bucket shows that a trainer of this very job ended well. If it cannot tell, a trainer will."""
        listing, reading = self.finish_checks()
        success = f"mesh-dalle-run:0:{self.fingerprint}\n".encode()
        return gcloud.answer(listing) is not None and (gcloud.answer(reading) or b"").startswith(success)

    def files_in_run(self) -> bytes | None:
        """With their sizes and dates, which change while a trainer works."""
        return gcloud.answer(["gcloud", "storage", "ls", "--long", self.in_run("")])

    def archive(self, engine: str) -> bytes:
        requirements = "\n".join(package.requirements(engine, self.config.trackers)).encode()
        files = {**package.files(), **self.configs, REQUIREMENTS_FILE: requirements}
        exports = (f"export {name}={shlex.quote(value)}\n" for name, value in self.variables.items())
        files[VARIABLES_FILE] = os.fsencode("".join(exports))
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(content), 0o600
                archive.addfile(entry, io.BytesIO(content))
        return buffer.getvalue()
