"""What `export --portable` adds to the weights: programs, a script that runs them, and a model card."""

from collections.abc import Callable, Sequence

import numpy as np

from mesh_dalle import storage
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.config.schema import VaeConfig
from mesh_dalle.datasets.prompts import sampler_features
from mesh_dalle.datasets.sheets import MAX_SHEET_PICTURES, contact_sheet, png_bytes
from mesh_dalle.engines import choice
from mesh_dalle.engines.interface import Arrays
from mesh_dalle.inference import model_card
from mesh_dalle.inference.model_card import CARD_FILE, SHEET_FILE
from mesh_dalle.runs import exporting
from mesh_dalle.runs.history import VAE_FOLDER
from mesh_dalle.runs.stored_model import StoredDalle, StoredModel
from mesh_dalle.runtime.console import say
from mesh_dalle.steps.graphs import Task

Draw = Callable[[Sequence[str], Sampling], np.ndarray]
_UNPROMPTED, _COLUMNS, _GUIDANCE = 8, 4, 3.0


def _own_prompts(model: StoredDalle) -> list[str]:
    """The dataset's captions are not ours to publish, so with no prompt of the user's the sheet has none."""
    public = [text for text in model.config.sample_prompts if not model.words.spells_a_rare_word(text, model.tokenizer)]
    if len(public) < len(model.config.sample_prompts):
        say("The card leaves out the sample_prompts with a word that only one caption has. --prompt shows any.")
    return public or [""] * _UNPROMPTED


def _vae_programs(config: VaeConfig) -> dict[str, bytes]:
    size, grid = config.dataset.size, config.grid
    examples: dict[Task, Arrays] = {
        "encode": {"image": np.zeros([1, *size, config.n_channels], np.uint8)},
        "decode": {"tokens": np.zeros([1, *grid], np.int32)},
    }
    return choice.jax_exporter().program_files(config, examples)


def _dalle_files(model: StoredDalle, prompts: Sequence[str], draw: Draw) -> dict[str, bytes]:
    example = sampler_features(model.config, model.tokenizer, [""], Sampling())
    files = choice.jax_exporter().program_files(model.config, {"sample": example, "sample_in_two_passes": example})
    files |= {f"{VAE_FOLDER}/{name}": content for name, content in _vae_programs(model.vae.config).items()}
    prompts = (prompts or _own_prompts(model))[:MAX_SHEET_PICTURES]
    guidance = _GUIDANCE if model.config.caption_dropout and any(prompts) else 1.0
    sheet = contact_sheet(list(draw(prompts, Sampling(guidance=guidance))), prompts, _COLUMNS)
    return files | {SHEET_FILE: png_bytes(sheet), CARD_FILE: model_card.of_dalle(model, prompts, guidance)}


def write(folder: str, model: StoredModel, prompts: Sequence[str], draw: Draw) -> None:
    say("Writing programs for CPUs, GPUs and TPUs.")
    if isinstance(model, StoredDalle):
        files = _dalle_files(model, prompts, draw)
        storage.make_folder(storage.join(folder, VAE_FOLDER))
    else:
        files = _vae_programs(model.vae.config) | {CARD_FILE: model_card.of_vae(model)}
    for name, content in (files | choice.jax_exporter().script_files()).items():
        storage.write_bytes(storage.join(folder, name), content)
    exporting.export(model, folder, as_safetensors=True)
