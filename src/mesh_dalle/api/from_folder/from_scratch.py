"""`train` without a base: a VAE, and then a transformer."""

import time
from typing import Any

from mesh_dalle.api.from_folder.folder import settings_of
from mesh_dalle.api.from_folder.job import TimedJob
from mesh_dalle.config.common_keys import DatasetConfig
from mesh_dalle.config.extent import Extent, Spelt
from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.schema import Config
from mesh_dalle.datasets.splits import find_splits
from mesh_dalle.errors import UserError
from mesh_dalle.inference import verdict
from mesh_dalle.planning import recipe
from mesh_dalle.planning.recipe import DataFacts
from mesh_dalle.runs import checkpoints
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.console import tell
from mesh_dalle.training.timing import Timing

_PAUSES = 5  # that even the shortest job has
_MOST_TIMINGS = 3


class FromScratch(TimedJob):
    stages = 4

    def _flops(self, timing: Timing) -> float:
        """That the time left allows."""
        return timing.flops_per_second * max(1, 0.95 * self.left - _PAUSES * self.pause_seconds)

    def _size(self, flops: float) -> Spelt:
        seen, built = self.material.preview, self.material.built
        if built and not built.size.is_square:
            return self.material.options.get("image_size") or built.image_size
        return self.material.options.get("image_size") or recipe.image_size(
            seen.pictures, seen.side, flops, self.devices
        )

    def _models(self, data: DataFacts, flops: float) -> list[recipe.Keys]:
        shares = {recipe.vae: data.vae_share, recipe.dalle: 1 - data.vae_share}
        return [choose(data, flops * share, self.devices) for choose, share in shares.items()]

    def _require_time_for(self, data: DataFacts, timing: Timing) -> None:
        smallest = [recipe.sized(keys, data) for keys in self._models(data, 0)]
        seconds = sum(recipe.FEWEST_STEPS[x.model_type] * timing.step_seconds(x) for x in smallest)
        self.require(seconds + data.pictures / 32 * timing.step_seconds(smallest[0]) / 3 + _PAUSES * self.pause_seconds)

    def _timed(self) -> Timing:
        """A small model leaves an accelerator mostly idle, so the one that its speed suggests is timed in turn."""
        tell(f"Timing a step on {self.engine.description}.")
        timed: Config | None = None
        flops = 0.0
        for _ in range(_MOST_TIMINGS):
            data = DataFacts(max(1, self.material.preview.pictures), self._size(flops))
            config = recipe.sized(self._models(data, flops)[1], data)
            if timed and model_flops(config) < 4 * model_flops(timed):
                break
            timing, timed = self.time(config), config
            flops = self._flops(timing)
        self._require_time_for(data, timing)
        return timing

    def build_options(self) -> dict[str, Any]:
        if self.material.preview.are_cut_outs and not self.material.options.keys() & {"transparent", "background"}:
            tell(
                "Most of these pictures have transparency, which is filled with white. To keep it, start again in "
                "another --out, with --transparent."
            )
        return self.material.options_for(self._size(self._flops(self._timed())))

    def _choose(self) -> None:
        timing, state = self.timing or self._timed(), self.folder.state
        size = self.material.options.get("image_size") or state.build_options["image_size"]
        train = find_splits(DatasetConfig(train_path=state.dataset)).train
        if not (train.manifest and train.manifest.tokenizer):
            raise UserError(f"{state.dataset} has no captions. `mesh-dalle caption` writes some.")
        self._require_time_for(data := DataFacts.of(train, size), timing)
        vae, dalle = (
            self.completed(keys, config := recipe.sized(keys, data), timing.step_seconds(config), **dataset)
            for keys, dataset in zip(
                self._with_vae(self._models(data, self._flops(timing))), [{"image_size": size}, {}], strict=True
            )
        )
        grid, kind = recipe.sized(vae, data).grid, {1: "grey", 3: "colour", 4: "transparent"}[vae["n_channels"]]
        tell(f"Chosen for {train.records:,} pictures and {timing.flops_per_second / 1e9:,.0f} GFLOP/s:")
        tell(f"  Pictures: {kind}, of {Extent.of(vae['dataset']['image_size'])} pixels, in {grid} tokens.")
        self.announce("The VAE", vae)
        self.announce("The transformer", dalle)

    def _with_vae(self, models: list[recipe.Keys]) -> list[recipe.Keys]:
        return [models[0], models[1] | {"vae_model": self.folder.file("vae")}]

    def _show(self, vae: StoredModel) -> None:
        rebuilt = verdict.Rebuilt.of(vae, self.engine, self.splits.for_evaluation)
        tell(f"  Look at {self.folder.write_sheet('reconstructions', rebuilt.sheet())}, of step {vae.step:,}.")

    def prepare(self) -> None:
        if not self.folder.has_config("dalle"):
            self._choose()
        self.begin("Training the VAE")
        if checkpoints.steps_in(self.folder.file("dalle")):  # whose tokens are this VAE's, as it is
            return
        config = self.folder.config("vae", settings_of("vae", self.settings))
        seconds = self.step_seconds("vae") or (self.timing or self.time(config)).step_seconds(config)
        spent = seconds * max(checkpoints.steps_in(config.model_path), default=0)
        share = DataFacts(self.splits.train.records, 0).vae_share
        self._show(self.train("vae", time.monotonic() + share * (self.left + spent) - spent, seconds, self._show))
