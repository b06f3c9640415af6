"""What comes before a run's first step: checks of its inputs against its folder, and the files that describe it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from mesh_dalle import storage
from mesh_dalle.errors import UserError
from mesh_dalle.runs import history, stored_model
from mesh_dalle.runs.folders import COUNTS_FILE
from mesh_dalle.runs.history import VAE_FOLDER
from mesh_dalle.runs.info import INFO_FILE, Info, Preparation, format_version, read_info
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.console import say, warn
from mesh_dalle.runtime.processes import Processes
from mesh_dalle.training.inputs.common import Inputs, own_config

_LENGTHS = ("train_steps:", "lr_decay_end:", "temp_anneal_steps:", "discriminator_start:", "steps_per_eval:")


def check_deletable(inputs: Inputs) -> None:
    folder = inputs.config.model_path
    remedy = "Choose another model_path, or set vae_model or init_from to a model outside it."
    for model in inputs.sources:
        own = (folder, storage.join(folder, VAE_FOLDER))
        if any(storage.is_within(model.folder, path) and storage.is_within(path, model.folder) for path in own):
            raise UserError(f"--new would delete {model.folder}, which this run needs. {remedy}")
    inner = read_info(storage.join(folder, VAE_FOLDER))
    if inner and inner.kind == "run":
        raise UserError(f"--new would delete the run in {folder}/{VAE_FOLDER}. Move it out first.")


def check_optimizer_state(inputs: Inputs, resumed: StoredModel) -> None:
    if changed := stored_model.differences(resumed.config.training_state, inputs.config.training_state):
        remedy = "Or start a run in another model_path with this one as init_from:"
        problem = f"{resumed.folder} has another optimizer state. {own_config(resumed)} {remedy}"
        raise UserError("\n  ".join([problem, *changed]))


def warn_of_changes(inputs: Inputs, resumed: StoredModel) -> None:
    old, new = resumed.config.settings(), inputs.config.settings()
    new.pop("rewarm", None)
    if changed := stored_model.differences(old, new):
        report = say if all(line.startswith(_LENGTHS) for line in changed) else warn
        report("\n  ".join([f"resuming {resumed.folder} with other settings:", *changed]))
    if inputs.splits.fingerprint != resumed.info.dataset_fingerprint:
        warn("the training data is not what this run last read. It carries on at the same position in the new data.")
    elif (resumed.config.seed, resumed.config.train_batch_size) != (inputs.config.seed, inputs.config.train_batch_size):
        warn("another seed or batch size moves the position in the data, so this epoch repeats or skips examples.")


def prepare_folder(inputs: Inputs, derived_keys: list[str] | None, processes: Processes) -> Info:
    """A resumed run's record stays as it is, until `recording` has a step to tell of."""
    folder, resumed = inputs.config.model_path, inputs.resumed
    preparation = Preparation.of(inputs.splits.train.manifest)
    info = Info(
        format_version=format_version(inputs.config, preparation, hides_words=inputs.hides_words),
        kind="run",
        run_id=resumed.info.run_id if resumed else processes.from_first(lambda: uuid.uuid4().hex),
        dataset_fingerprint=inputs.splits.fingerprint,
        architecture=inputs.config.architecture,
        preparation=preparation,
        derived_keys=derived_keys,
        **inputs.facts,
    )

    def write() -> None:
        if not resumed:
            info.write(folder)  # first, so that whatever a kill leaves behind is known to be ours
            history.write(folder, inputs.config)
            inputs.write_parts()
        if inputs.record_counts:
            storage.write_json(storage.join(folder, COUNTS_FILE), inputs.record_counts)

    processes.wait()  # until no host is still reading what this replaces
    processes.from_first(write)
    if processes.count > 1:
        path = storage.join(folder, INFO_FILE)
        processes.check_same({path: "there" if storage.exists(path) else "absent"})
    return info


@contextmanager
def recording(run: StoredModel, processes: Processes) -> Iterator[None]:
    """Around the first save of the steps that its settings have trained since `run.step`."""
    if run.step:
        processes.from_first(lambda: history.record(run.folder, run.config, run.step))
    yield
    if run.step:
        processes.from_first(lambda: run.info.write(run.folder))
