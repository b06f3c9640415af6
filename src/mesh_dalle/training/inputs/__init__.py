"""What a run is trained on: its data, tokenizer, VAE and first weights, found and checked against each other."""

import os

from mesh_dalle import storage
from mesh_dalle.config.extent import Extent
from mesh_dalle.config.loading import replace
from mesh_dalle.config.schema import NAMES_OR_PATHS, Config, VaeConfig
from mesh_dalle.datasets.splits import find_splits
from mesh_dalle.errors import UserError
from mesh_dalle.runs import export_folder
from mesh_dalle.runs.folders import COUNTS_FILE
from mesh_dalle.runs.info import checkpoint_folder
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.console import say, warn
from mesh_dalle.runtime.processes import Processes
from mesh_dalle.steps import schedules
from mesh_dalle.training.inputs.common import Inputs
from mesh_dalle.training.inputs.dalle import DalleInputs
from mesh_dalle.training.inputs.vae import VaeInputs


def _pinned(name: str, stored: str | None) -> str:
    """A folder gets its full path, so that nothing later takes it for a Hub name. A stored model keeps its spelling."""
    if stored and (stored in (name, storage.absolute(name)) or stored.endswith(f"/{os.path.normpath(name)}")):
        return stored
    return storage.absolute(name) if storage.exists(storage.absolute(name)) else name


def _resolved(config: Config, resumed: StoredModel | None, earlier: StoredModel | None) -> Config:
    paths = {key: storage.absolute(path) for key, path in config.values_of(config.PATHS).items() if path}
    stored = earlier.config.values_of(NAMES_OR_PATHS) if earlier else {}
    paths |= {key: _pinned(name, stored.get(key)) for key, name in config.values_of(NAMES_OR_PATHS).items() if name}
    mix = {storage.absolute(path): weight for path, weight in config.dataset.mix.items()}
    if len(mix) < len(config.dataset.mix):
        raise UserError("dataset.mix names one dataset twice. Name it once, with the sum of the weights.")
    others = {"dataset.mix": mix, "model_path": checkpoint_folder(config.model_path), "rewarm": None}
    config = replace(config, paths | others)
    return schedules.carried_on(resumed.config, config, resumed.step) if resumed else config


def _tell_of_resizing(stored: Extent, size: Extent, *, is_resumed: bool) -> None:
    if not stored.is_shaped_like(size):
        warn(
            f"the dataset's images are {stored}, and are cropped to the VAE's {size}. To keep them whole, train the "
            f"VAE with --set dataset.image_size={stored.spelt}."
        )
    elif stored.area < size.area:
        warn(f"the dataset's images are {stored}, and are enlarged to the VAE's {size}.")
    elif stored != size and not is_resumed:
        say(f"The dataset's images are {stored}, and are shrunk to the VAE's {size}.")


def find_inputs(config: Config, processes: Processes, resumed: StoredModel | None) -> Inputs:
    """Changes nothing on disk. `resumed` is the run at `model_path`, if training carries on from it."""
    init_from = StoredModel.open(config.init_from) if config.init_from and not resumed else None
    earlier, remedy = (resumed, "choose another model_path") if resumed else (init_from, "remove init_from")
    if earlier and earlier.config.model_type != config.model_type:
        raise UserError(
            f"{earlier.folder} holds another model, of model_type {earlier.config.model_type}, so {remedy}."
        )
    config = _resolved(config, resumed, earlier)
    counts_file = storage.join(config.model_path, COUNTS_FILE)
    splits = find_splits(config.dataset, storage.read_json(counts_file) if storage.exists(counts_file) else {})
    inputs: Inputs = (VaeInputs if isinstance(config, VaeConfig) else DalleInputs)(config, splits, resumed, init_from)
    if earlier:
        inputs.check_continues(earlier, remedy)
    for source in inputs.sources:  # tokens are cached beside the data
        export_folder.check_outside(source.folder, *config.data_paths.values())

    if splits.train.manifest:
        _tell_of_resizing(splits.train.manifest.size, inputs.config.dataset.size, is_resumed=bool(resumed))
    facts = {"The train data's fingerprint": splits.fingerprint}
    facts |= {"The eval data's fingerprint": splits.eval.fingerprint} if splits.eval else {}
    steps = {f"The step of {source.folder}": source.step for source in inputs.sources}
    processes.check_same(inputs.config.flat() | facts | steps)
    return inputs
