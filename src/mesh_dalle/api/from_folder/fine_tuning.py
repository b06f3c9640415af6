"""`train --from`: a base model learns a few new pictures, mixed with what it knew."""

import glob
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mesh_dalle import storage
from mesh_dalle.api.from_folder.job import TimedJob
from mesh_dalle.config.common_keys import DatasetConfig
from mesh_dalle.config.loading import replace
from mesh_dalle.datasets.manifest import read_manifest
from mesh_dalle.datasets.splits import SplitFiles, find_splits
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.errors import UserError
from mesh_dalle.inference import replay, verdict
from mesh_dalle.planning import recipe
from mesh_dalle.runs.stored_model import StoredDalle
from mesh_dalle.runtime.console import tell, warn

_PAUSES = 3
_REPLAY_SHARE = 0.2  # of the time, where drawing a batch costs about what a step on it does, and half as much again
_REPLAYED = (128, 50_000)  # the fewest examples, and the most


def _first_shards(path: str, split: SplitFiles, examples: int) -> str:
    """A large dataset's first 1, 10 or 100 shards, since encoding more than training reads would waste the time."""
    if not split.manifest or not storage.is_folder(path) or split.records <= max(examples, split.files[0].records):
        return path
    digits = int(math.log10(max(1, examples / split.files[0].records)))
    return storage.join(glob.escape(path), f"train-{'?' * digits:0>5}.tfrecords")


@dataclass
class FineTuning(TimedJob):
    base: StoredDalle
    base_path: str
    stages = 4
    better_vae = "The base's stays as it is. Take a base that has seen more such pictures, or train without --from."

    def build_options(self) -> dict[str, Any]:
        return self.material.options_of(self.base)

    def _check_vae(self, new: SplitFiles) -> None:
        rebuilt = verdict.Rebuilt.of(self.base, self.engine, new)
        sheet, psnr = self.folder.write_sheet("reconstructions", rebuilt.sheet(worst_first=True)), rebuilt.psnr
        if poor := int(np.sum(psnr < verdict.POOR)):
            warn(
                f"the base's VAE cannot draw {poor} of {len(psnr)} of the new pictures well, and fine-tuning will not "
                f"mend that. {sheet} shows the best that can be had. If that will not do, train without --from."
            )
        else:
            tell(f"  The base's VAE draws the new pictures at {np.median(psnr):.1f} dB. Look at {sheet}.")

    def _old_data(self, examples: int) -> dict[str, float]:
        """The base's datasets with their weights, if they are all there as it was trained on them."""
        dataset = self.base.config.dataset
        with suppress(UserError):
            if (
                self.base.info.kind == "run"
                and (found := find_splits(dataset)).fingerprint == self.base.info.dataset_fingerprint
            ):
                weights = {dataset.train_path: 1.0, **dataset.mix}
                pairs = zip(weights.items(), found.for_training, strict=True)
                if all(split.manifest for split in found.for_training):
                    return {_first_shards(path, split, examples): weight for (path, weight), split in pairs}
        return {}

    def _replayed(self, examples: int) -> str:
        if not read_manifest(folder := self.folder.file("replay")):
            count = int(np.clip(examples * _REPLAY_SHARE / 1.5, *_REPLAYED))
            tell(f"  The base's dataset is not at hand, so it writes and draws {count:,} examples of what it knows.")
            replay.write(self.base, Tokenizer.load(self.folder.state.dataset), self.engine, count, folder)
        return folder

    def prepare(self) -> None:
        self.begin("Gathering what the base knows")
        if self.folder.has_config("dalle"):
            return
        base, new = self.base.config, find_splits(DatasetConfig(train_path=self.folder.state.dataset)).train
        self._check_vae(new)
        keys = recipe.fine_tuned(base, recipe.DataFacts.of(new, base.dataset.image_size), self.devices)
        plain: recipe.Keys = {
            "mesh_shape": None,
            "layout": None,
            "bf_16": False,
            "tokens_per_mb_per_replica": None,
            "dataset.mix": {},
        }
        schedule = partial(recipe.fine_tuning_schedule, base, new.records)
        config = replace(base, keys | schedule(100) | plain | {"eval_batch_size": keys["train_batch_size"]})
        seconds = self.time(config).step_seconds(config)
        self.require(
            (recipe.FEWEST_STEPS["fine-tuning"] * seconds + _PAUSES * self.pause_seconds) / (1 - _REPLAY_SHARE)
        )
        examples = int(max(0, self.left) / seconds * config.train_batch_size)
        old = self._old_data(examples) or {self._replayed(examples): 1.0}
        scale = recipe.old_weight(new.records) / sum(old.values())
        keys |= schedule(max(1, int((self.left - _PAUSES * self.pause_seconds) / seconds)))
        keys |= {"init_from": self.base_path, "vae_model": self.base.vae.folder}
        mix = {path: max(0.001, round(weight * scale, 3)) for path, weight in old.items()}
        tell(f"  One example in {1 + sum(mix.values()):.2g} is new. The others come from {', '.join(mix)}.")
        self.announce(
            "The transformer", self.completed(keys, config, seconds, mix=mix, image_size=base.dataset.image_size)
        )

    def more_of_the_verdict(self, model: StoredDalle, drawings: list[verdict.Drawings]) -> list[str]:
        shares = (verdict.Likeness.of(old).matched for old in drawings[1:])
        return [
            f"Of samples for the base's captions, {share:.0%} look most like their own pictures." for share in shares
        ]
