"""Writes an export: a model as it is published, with nothing about its maker. It has no path and no rare word."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mesh_dalle import storage
from mesh_dalle.config import loading
from mesh_dalle.config.schema import IMPERSONAL, NAMES_OR_PATHS, NO_PATH, Config
from mesh_dalle.datasets import hiding
from mesh_dalle.datasets.splits import find_splits
from mesh_dalle.datasets.tokenizer import is_a_path
from mesh_dalle.datasets.words import Words
from mesh_dalle.errors import UserError
from mesh_dalle.runs import checkpoints, history, safetensors_files
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runs.history import VAE_FOLDER
from mesh_dalle.runs.info import format_version
from mesh_dalle.runs.stored_model import StoredDalle, StoredModel
from mesh_dalle.runtime.console import warn


def public_config(config: Config) -> Config:
    changes = {key: IMPERSONAL[key] for key in config.values_of(IMPERSONAL)}
    for key, name in config.values_of(NAMES_OR_PATHS).items():
        if name and (is_a_path(name) or storage.exists(name)):
            changes[key] = None if key == "tokenizer" else NO_PATH
    if config.init_from:
        changes["init_from"] = NO_PATH
    return loading.replace(config, changes)


def write_weights(folder: str, step: int, weights: Iterable[tuple[str, np.ndarray]], as_safetensors: bool) -> None:
    checkpoints.keep_only(folder, [])  # what an earlier attempt left
    if as_safetensors:
        safetensors_files.write(folder, step, weights)
    else:
        checkpoints.write(Checkpoint(folder, step), weights)
        checkpoints.keep_only(folder, [step])


def _counted_words(model: StoredDalle) -> Words:
    """A run without `word_counts.json` has its words counted in its dataset, if that is still at hand."""
    words, config = model.words, model.config
    if words.counts or not model.tokenizer.can_grow:
        return words
    with suppress(UserError, OSError):  # then every word is taken to be rare, which is safe
        data = find_splits(config.dataset).train
        if data.fingerprint == model.info.dataset_fingerprint:
            return replace(Words.collect(data, model.tokenizer, config.text_seq_len), seen=words.seen)
    if words.seen is None:
        warn(
            f"{model.folder} has no list of its words, and its dataset is no longer {config.dataset.train_path}. "
            "The export may misread words that its tokenizer splits. To avoid that, put the dataset back first."
        )
    return words


def _write_text_parts(model: StoredDalle, folder: str) -> bool:
    """Returns whether they hide words."""
    words = _counted_words(model)
    tokenizer = hiding.without_rare_words(model.tokenizer, words.possible_pieces(model.tokenizer))
    tokenizer.save(folder)
    words.for_export().save(folder)
    return bool(tokenizer.hidden_words)


def export(model: StoredModel, folder: str, *, as_safetensors: bool = False) -> None:
    """Writes what sampling needs. `run.json` comes last, so a folder that has it is complete."""
    storage.make_folder(folder)
    hides_words, config = False, public_config(model.config)
    if isinstance(model, StoredDalle):
        hides_words = _write_text_parts(model, folder)
        export(model.vae, storage.join(folder, VAE_FOLDER), as_safetensors=as_safetensors)
    write_weights(folder, model.step, model.checkpoint.weights(), as_safetensors)
    history.write(folder, config, [period._replace(config=public_config(period.config)) for period in model.earlier])
    version = format_version(config, model.preparation, hides_words=hides_words)
    facts = {"format_version": version, "architecture": config.architecture, "preparation": model.preparation}
    model.info.model_copy(update={"kind": "export", **facts}).write(folder)
