"""A transformer's inputs, with its VAE and tokenizer."""

import dataclasses
import operator
from functools import reduce
from typing import Any

from mesh_dalle import storage
from mesh_dalle.config.loading import fill, fit_to_vae, replace, resized_for, vae_config_of
from mesh_dalle.config.schema import NO_PATH, DalleConfig
from mesh_dalle.datasets.damage import DamagedShard
from mesh_dalle.datasets.splits import SplitFiles, Splits
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.datasets.words import Words
from mesh_dalle.engines.interface import Engine
from mesh_dalle.errors import UserError
from mesh_dalle.models.pretrained import t5
from mesh_dalle.runs import checkpoints, exporting
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runs.history import VAE_FOLDER
from mesh_dalle.runs.info import split_step
from mesh_dalle.runs.stored_model import StoredDalle, StoredModel, StoredVae, differences
from mesh_dalle.runtime.console import say, warn
from mesh_dalle.training import token_cache
from mesh_dalle.training.assessment import Samples, Sheets
from mesh_dalle.training.inputs import growth
from mesh_dalle.training.inputs.common import Inputs


def _named_vae(config: DalleConfig) -> StoredVae:
    described = vae_config_of(config)
    path = config.vae_checkpoint_path or (described.model_path if described else config.vae_model)
    if not storage.exists(split_step(path)[0]):
        raise UserError(f"vae_model: there is no VAE at {path}. Train it with `mesh-dalle train-vae`, or name its run.")
    vae = StoredModel.open(path)
    if not isinstance(vae, StoredVae):
        raise UserError(f"vae_model: {path} is a DALL-E run. The VAE that it keeps is {vae.vae.folder}.")
    if described and (changed := differences(vae.config.architecture, described.architecture)):
        problem = f"{path} was not trained from {config.vae_model}. To use it as it is, set vae_model to {path}."
        raise UserError("\n  ".join([problem, *changed]))
    return vae


def _vae(config: DalleConfig, resumed: StoredDalle | None) -> StoredVae:
    if resumed is None:
        vae = _named_vae(config)
        if vae.step < vae.config.train_steps and vae.info.kind == "run" and not config.vae_checkpoint_path:
            warn(f"the VAE in {vae.folder} has had only {vae.step:,} of its {vae.config.train_steps:,} steps.")
        return vae
    kept = resumed.vae
    try:
        named = _named_vae(config)
    except UserError:
        say(f"Cannot open the VAE {config.vae_model} any more; using this run's own copy.")
        return kept
    chosen_step = split_step(config.vae_checkpoint_path or config.vae_model)[1] is not None
    if named.info.run_id == kept.info.run_id and named.step != kept.step and not chosen_step:
        say(f"{named.folder} is now at step {named.step:,}; this run keeps to its own copy, of step {kept.step:,}.")
    elif named.fingerprint != kept.fingerprint:
        raise UserError(
            f"{named.folder} is not the VAE that {resumed.folder} was trained with, so its tokens mean other things. "
            f"Set vae_model to {kept.folder} to carry on, or choose another model_path to start again."
        )
    return kept


def _tokenizer(config: DalleConfig, splits: Splits, resumed: StoredDalle | None) -> Tokenizer:
    if any(split.kind != "records" or (split.manifest and not split.manifest.tokenizer) for split in splits.present):
        raise UserError("The dataset has no captions. Build one from captioned images with `mesh-dalle build-dataset`.")
    if splits.train.manifest and not config.tokenizer:
        tokenizer = Tokenizer.load(splits.train.folder)
    elif resumed and resumed.config.tokenizer == config.tokenizer:
        tokenizer = resumed.tokenizer  # needs no network, and its source may be gone
    else:
        tokenizer = Tokenizer.named(config.tokenizer or "gpt2")
    for split in filter(None, (splits.train, splits.eval)):  # the captions of the mixed ones are written anew
        written = split.manifest and split.manifest.tokenizer
        if written and written.fingerprint != tokenizer.fingerprint:
            used = config.tokenizer or storage.join(splits.train.folder, "tokenizer.json")
            raise UserError(
                f"The {split.name} captions in {split.folder} were not written with the tokenizer {used}. "
                f"Remove the key tokenizer if it is set, or build that dataset with --overwrite --tokenizer {used}"
            )
    return tokenizer


def _with_text_encoder(config: DalleConfig, tokenizer: Tokenizer, earlier: StoredDalle | None) -> DalleConfig:
    """A run holds its encoder, so one that is resumed or fine-tuned needs neither the files nor the network."""
    if not config.text_encoder:
        return config
    if earlier:
        return replace(config, {"text_encoder_shape": earlier.config.text_encoder_shape})
    shape = t5.read_shape(config.text_encoder)
    if Tokenizer.named(config.text_encoder).fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"text_encoder: the captions were not written with the tokenizer of {config.text_encoder}. "
            f"Build the dataset with --tokenizer {config.text_encoder}."
        )
    return replace(config, {"text_encoder_shape": shape})


class DalleInputs(Inputs):
    config: DalleConfig
    resumed: StoredDalle | None
    init_from: StoredDalle | None

    def _complete(self, config: DalleConfig) -> DalleConfig:
        vae, self.tokenizer = _vae(config, self.resumed), _tokenizer(config, self.splits, self.resumed)
        config = fill(config, {"text_vocab_size": self.tokenizer.vocab_size}, "the tokenizer, with its padding token")
        config = _with_text_encoder(config, self.tokenizer, self.resumed or self.init_from)
        resized = resized_for(config, vae.config)
        self.vae = vae if resized == vae.config else dataclasses.replace(vae, config=resized)
        self.sources.append(self.vae)
        self.hides_words = bool(self.tokenizer.hidden_words)
        self.facts = {
            "tokenizer_fingerprint": self.tokenizer.fingerprint,
            "vae_fingerprint": self.vae.fingerprint,
        }
        return fit_to_vae(config, resized)

    def check_continues(self, source: StoredModel, remedy: str) -> None:
        if self.tokenizer.fingerprint != source.info.tokenizer_fingerprint:
            base = self.init_from.tokenizer if self.init_from and not self.config.text_encoder else None
            if not (base and self.tokenizer.extends(base)):
                more_words = " --add-words" if base and base.can_grow else ""
                raise UserError(
                    f"The dataset's tokenizer is not the one that {source.folder} was trained with. "
                    f"Build the dataset with --tokenizer {source.folder}{more_words}, or {remedy}."
                )
        if self.vae.fingerprint != source.info.vae_fingerprint:
            raise UserError(
                f"{self.vae.folder} is not the VAE that {source.folder} was trained with. "
                f"Set vae_model to {source.vae.folder}, or {remedy}."
            )
        super().check_continues(source, remedy)

    def _architecture_of(self, source: StoredModel) -> dict[str, Any]:
        old, new = source.config.architecture, self.config.architecture
        if old["text_encoder"] == NO_PATH and new["text_encoder"]:  # an export holds its encoder, but not its path
            del old["text_encoder"]
        return old | {key: new[key] for key in growth.KEYS if self.init_from and growth.holds(new[key], old[key])}

    def first_weights(self) -> Checkpoint | None:
        config, source = self.config, self.init_from
        if source is None:
            name, shape = config.text_encoder, config.text_encoder_shape
            return checkpoints.temporary(0, t5.read_weights(name, shape)) if name and shape else None
        if config.values_of(growth.KEYS) == source.config.values_of(growth.KEYS):
            return source.checkpoint
        weights, old, new = source.checkpoint.weights(), source.tokenizer, self.tokenizer
        return checkpoints.temporary(0, ((name, growth.grown(name, x, config, old, new)) for name, x in weights))

    def sheets(self, model: StoredModel, engine: Engine, split: SplitFiles, images: SplitFiles) -> Sheets:
        return Samples(self.config, self.tokenizer, model.vae, engine, split, images)

    def encoded(
        self, split: SplitFiles, engine: Engine, examples: int | None = None, damaged: DamagedShard | None = None
    ) -> SplitFiles:
        if damaged and any(damaged.path == file.path for each in self.splits.present for file in each.files):
            raise damaged  # images cannot be made again
        return token_cache.Cache(self.config, self.vae, self.tokenizer, split, examples).files(engine, damaged)

    def write_parts(self) -> None:
        self.tokenizer.save(self.config.model_path)
        if self.vae.folder != (kept := storage.join(self.config.model_path, VAE_FOLDER)):
            exporting.export(self.vae, kept)

    def note_data(self, data: Splits) -> None:
        """Brings the run's words up to date with these captions. It leaves no list that might lack one."""
        config, resumed = self.config, self.resumed
        same_data = resumed and resumed.info.dataset_fingerprint == self.splits.fingerprint
        is_current = resumed and (resumed.words.counts if same_data else resumed.step >= config.train_steps)
        if config.text_encoder or is_current:
            return
        # Replayed captions repeat, so a word of one image would pass for a common one, which exports spell.
        real = (x for x, images in zip(data.for_training, self.splits.for_training, strict=True) if not images.drawn_by)
        counted = [Words.collect(split, self.tokenizer, config.text_seq_len) for split in real]
        words, earlier = reduce(operator.or_, counted, Words(set())), resumed or self.init_from
        if earlier and (config.init_from or not same_data or earlier.words.seen is not None):
            words |= earlier.words
        words.save(config.model_path)
