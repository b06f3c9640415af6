"""A run's folder: what may be resumed, what may be deleted, and what is written before the first step."""

import uuid

from mesh_dalle import storage
from mesh_dalle.config.schema import Config
from mesh_dalle.console import warn
from mesh_dalle.errors import UserError
from mesh_dalle.storage import LOCK_FILE
from mesh_dalle.training import checkpoints, stored
from mesh_dalle.training.inputs import COUNTS_FILE, Inputs
from mesh_dalle.training.stored import Info, StoredModel

_DECIDE_THE_EXAMPLES = ("seed", "train_batch_size")


def own_info(folder: str) -> Info | None:
    """None if the folder is free for a run. Refuses one that holds anything but a run."""
    info = stored.read_info(folder)
    if info and info.kind == "export":
        raise UserError(f"model_path: {folder} is an export. To train on from it, name it as init_from of a new run.")
    in_the_way = set(storage.names(folder)) - {LOCK_FILE, f"{stored.INFO_FILE}.partial"}
    if not info and (in_the_way or (storage.exists(folder) and not storage.is_folder(folder))):
        raise UserError(
            f"model_path: {folder} exists and is not a mesh-dalle run, so it is left alone. Choose another."
        )
    return info


def resumable(folder: str) -> StoredModel | None:
    info = own_info(folder)
    step = checkpoints.newest_whole(folder) if info else None
    return None if info is None or step is None else StoredModel(folder, info, stored.read_config(folder), step)


def check_deletable(inputs: Inputs) -> None:
    folder = inputs.config.model_path
    needed = [split.folder for split in inputs.splits.present]
    needed += [model.folder for model in (inputs.vae, inputs.init_from) if model]
    for path in needed:
        if storage.is_within(path, folder):
            raise UserError(f"--new would delete {path}, which this run needs. Choose another model_path.")
    for name in storage.names(folder):
        path = storage.join(folder, name)
        if name != stored.VAE_FOLDER and storage.is_folder(path) and not name.startswith(("model.ckpt", "tokens-")):
            raise UserError(f"--new would delete {path}, which training did not write. Move it out first.")
    inner = stored.read_info(storage.join(folder, stored.VAE_FOLDER))
    if inner and inner.kind == "run":
        raise UserError(f"--new would delete the run in {folder}/{stored.VAE_FOLDER}. Move it out first.")


def clear(folder: str) -> None:
    """In an order that leaves a run with no checkpoint if it is cut short."""
    checkpoints.keep_only(folder, [])
    for name in sorted(set(storage.names(folder)) - {LOCK_FILE}, key=lambda name: name == stored.INFO_FILE):
        storage.remove(storage.join(folder, name))


def _saved_state(config: Config) -> dict[str, object]:
    """What decides which variables a checkpoint holds besides the weights."""
    momentum = config.optimizer == "adam" or config.beta_1 > 0
    return {"optimizer": config.optimizer, "beta_1 above 0": momentum, "ema_decay above 0": config.ema_decay > 0}


def check_resume(inputs: Inputs, resumed: StoredModel) -> None:
    if changed := stored.differences(_saved_state(resumed.config), _saved_state(inputs.config)):
        remedy = "Match it, or start a run in another model_path with this one as init_from:"
        raise UserError("\n  ".join([f"{resumed.folder} has another optimizer state. {remedy}", *changed]))
    old, new = resumed.config.flat(), inputs.config.flat()
    if changed := stored.differences(old, new):
        if old["train_steps"] != new["train_steps"]:
            changed.append("Schedules follow train_steps, unless their own keys are set.")
        warn("\n  ".join([f"resuming {resumed.folder} with other settings:", *changed]))
    if inputs.splits.train.fingerprint != resumed.info.dataset_fingerprint:
        warn("the training data is not what this run last read. It carries on at the same position in the new data.")
    elif any(old[key] != new[key] for key in _DECIDE_THE_EXAMPLES):
        warn("another seed or batch size moves the position in the data, so this epoch repeats or skips examples.")


def write(inputs: Inputs, resumed: StoredModel | None) -> Info:
    """`run.json` comes first, so that whatever a kill leaves behind is known to be ours."""
    folder = inputs.config.model_path
    info = Info(
        format="mesh-dalle",
        format_version=stored.FORMAT_VERSION,
        kind="run",
        run_id=resumed.info.run_id if resumed else uuid.uuid4().hex,
        dataset_fingerprint=inputs.splits.train.fingerprint,
        tokenizer_fingerprint=inputs.tokenizer.fingerprint if inputs.tokenizer else None,
        vae_fingerprint=inputs.vae.fingerprint if inputs.vae else None,
    )
    info.write(folder)
    storage.write_json(storage.join(folder, stored.CONFIG_FILE), inputs.config.to_json())
    if inputs.record_counts:
        storage.write_json(storage.join(folder, COUNTS_FILE), inputs.record_counts)
    if inputs.tokenizer and inputs.vae and not resumed:
        inputs.tokenizer.save(folder)
        kept = storage.join(folder, stored.VAE_FOLDER)
        if inputs.vae.folder != kept:
            inputs.vae.export(kept)
    return info
