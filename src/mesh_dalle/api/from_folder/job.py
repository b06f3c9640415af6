"""The stages of `train`, against the clock: what training from scratch and fine-tuning have in common."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mesh_dalle.api.from_folder.data import Material
from mesh_dalle.api.from_folder.folder import JobFolder, settings_of
from mesh_dalle.config.loading import Overrides, changed, parse_config, replace
from mesh_dalle.config.memory import in_microbatches
from mesh_dalle.config.schema import Config
from mesh_dalle.datasets.splits import Splits, find_splits
from mesh_dalle.engines.interface import Engine
from mesh_dalle.errors import UserError
from mesh_dalle.inference import verdict
from mesh_dalle.planning.recipe import Keys
from mesh_dalle.runs import folders, logs
from mesh_dalle.runs.stored_model import StoredDalle, StoredModel
from mesh_dalle.runtime.console import duration, only_warnings, tell
from mesh_dalle.training import capacity
from mesh_dalle.training.inputs import find_inputs
from mesh_dalle.training.pacing import Pacer
from mesh_dalle.training.signals import StopRequest, stop_requests
from mesh_dalle.training.timing import Timing, time_step

_SHOWN = ("convblocks", "n_embd", "n_layers", "text_seq_len", "train_batch_size", "lr", "caption_noise", "token_noise")
_PAUSE_PER_START = 2.5  # a pause builds the sampler too, and draws
_SECONDS_PER_LINE = 2  # of the log, at which a stretch can end


@dataclass
class TimedJob(ABC):
    folder: JobFolder
    material: Material
    minutes: float
    settings: Overrides
    engine: Engine
    may_exit: bool
    better_vae = "Start again in another --out, with more --minutes, or with pictures that are more alike."

    def __post_init__(self) -> None:
        self.deadline, self.devices = self.folder.origin + 60 * self.minutes, self.engine.device_count or 1
        self.timing: Timing | None = None
        self._stage, self._stages_begun, self._last_line = "", 0, 0.0

    @property
    @abstractmethod
    def stages(self) -> int: ...

    @abstractmethod
    def build_options(self) -> dict[str, Any]: ...

    @abstractmethod
    def prepare(self) -> None:
        """All that comes between the dataset and the transformer, whose config it writes."""

    def more_of_the_verdict(self, model: StoredDalle, drawings: list[verdict.Drawings]) -> list[str]:
        return []

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def pause_seconds(self) -> float:
        return _PAUSE_PER_START * (self.timing.start_seconds if self.timing else 3)

    def is_paced(self, kind: str) -> bool:
        return "train_steps" not in settings_of(kind, self.settings)

    def begin(self, stage: str) -> None:
        self._stage, self._stages_begun = f"[{self._stages_begun + 1}/{self.stages}] {stage}", self._stages_begun + 1
        self._last_line = time.monotonic()
        tell(f"{self._stage}. {duration(max(0, self.left))} left.")

    def require(self, seconds: float) -> None:
        if seconds > self.left and self.is_paced("dalle"):
            needed = math.ceil(self.minutes + (1.2 * seconds - self.left) / 60)
            raise UserError(
                f"{self.minutes:g} minutes in all are too few to be of use on {self.engine.description}. "
                f"Give --minutes {needed} or more, or use a faster device."
            )

    def on_the_devices(self, config: Config) -> Keys:
        """The keys that make a config fit them."""
        keys: Keys = {"bf_16": True} if self.engine.has_bfloat16 else {}
        examples = config.train_batch_size // self.devices
        while examples > 1 and not capacity.is_roomy(self.engine.job(replace(config, keys)), self.engine):
            keys |= in_microbatches(config, examples := examples // 2)
        return keys

    def time(self, config: Config) -> Timing:
        keys = self.on_the_devices(config) | {"model_path": self.folder.file("dalle")}
        self.timing = time_step(replace(config, keys | {"dataset.train_path": self.material.out}), self.engine)
        return self.timing

    def completed(self, keys: Keys, config: Config, step_seconds: float, **dataset: Any) -> Keys:
        """The chosen keys of a model that costs what `config` does, with its places and the user's own settings."""
        kind, lines = config.model_type, max(1, min(100, round(_SECONDS_PER_LINE / step_seconds)))
        keys = {
            "model_path": self.folder.file(kind),
            "dataset": {"train_path": self.folder.state.dataset, **dataset},
        } | keys
        keys |= {"iterations": lines, "steps_per_checkpoint": lines * math.ceil(120 / step_seconds / lines)}
        keys |= self.on_the_devices(config) | ({"token_cache": self.folder.file("tokens")} if kind == "dalle" else {})
        parse_config(keys, f"the {kind} config", own := settings_of(kind, self.settings))
        return changed(keys, own)

    def announce(self, name: str, keys: Keys) -> None:
        shown = ", ".join(f"{key} {keys[key]}" for key in _SHOWN if key in keys)
        self.folder.write_config(kind := keys["model_type"], keys)
        tell(f"  {name}: {shown}, and about {keys['train_steps']:,} steps. See {self.folder.file(kind)}.json.")

    def _report(self, step: int, values: Mapping[str, Any]) -> None:
        if time.monotonic() - self._last_line >= max(10, self.minutes / 2):
            self._last_line, steps = time.monotonic(), self._config.train_steps
            left = self.left if self.is_paced("dalle") else (steps - step) * values["step_seconds"]
            tell(
                f"{self._stage}: step {step:,} of {steps:,}, loss {values['loss']:.3g}. {duration(max(0, left))} left."
            )

    def train(
        self, kind: str, deadline: float, step_seconds: float, show: Callable[[StoredModel], None]
    ) -> StoredModel:
        has_more_time = self.minutes > self.folder.state.minutes

        def config_for(steps: int | None) -> Config:
            own = settings_of(kind, self.settings)
            self._config = self.folder.config(kind, type(own)(own, train_steps=steps) if steps else own)
            return self._config

        def shown(run: StoredModel) -> None:
            self.folder.state.minutes = self.minutes
            self.folder.count_time()
            show(run)

        before, until = folders.resumable(self.folder.file(kind)), deadline if self.is_paced(kind) else None
        pacer = Pacer(
            self.engine, config_for, until, step_seconds, self.pause_seconds, self._report, shown, self.may_exit
        )
        try:
            return pacer.finish(has_more_time=has_more_time)
        finally:
            if (after := folders.resumable(self.folder.file(kind))) and after.step != (before and before.step):
                self.folder.state.minutes = self.minutes
                self.folder.count_time()

    def step_seconds(self, kind: str) -> float | None:
        """As its run last logged them."""
        line = logs.line_at(self.folder.file(kind), "train", 2**31)
        return line["step_seconds"] if line else None

    @cached_property
    def splits(self) -> Splits:
        return find_splits(self.folder.config("dalle", settings_of("dalle", self.settings)).dataset)

    def _show_samples(self, run: StoredModel) -> None:
        assert isinstance(run, StoredDalle)
        (drawings,) = verdict.Drawings.of(run, self.engine, [self.splits.train], verdict.ON_A_SHEET)
        tell(f"  Look at {self.folder.write_sheet('samples', drawings.sheet(run.tokenizer))}, of step {run.step:,}.")

    def _train_transformer(self) -> StoredModel:
        config = self.folder.config("dalle", settings_of("dalle", self.settings))
        run, closing = folders.resumable(config.model_path), 3 + self.splits.train.records / 10_000
        self.begin("Encoding the pictures")
        inputs = find_inputs(config, self.engine.processes, run)
        inputs.for_steps(self.engine, 0)
        seconds = self.step_seconds("dalle") or (self.timing or self.time(inputs.config)).step_seconds(inputs.config)
        if run and run.step >= config.train_steps and self.minutes > self.folder.state.minutes:
            self.require(2 * self.pause_seconds + run.step / 20 * seconds)
        self.begin("Training the transformer")
        return self.train("dalle", self.deadline - min(closing, 10), seconds, self._show_samples)

    def _conclude(self, model: StoredDalle) -> None:
        splits, config = self.splits, model.config
        drawings = verdict.Drawings.of(model, self.engine, splits.for_training[:2], verdict.JUDGED)
        sheet = self.folder.write_sheet("samples", drawings[0].sheet(model.tokenizer))
        rebuilt = verdict.Rebuilt.of(model, self.engine, splits.for_evaluation)
        if not self.folder.state.base:
            self.folder.write_sheet("reconstructions", rebuilt.sheet())
        epochs = model.step * config.train_batch_size / splits.train.records / (1 + sum(config.dataset.mix.values()))
        more_time = f"Run this again with --minutes {2 * self.minutes:g}, and it trains on from here."
        *found, remedy = verdict.in_words(
            rebuilt, splits.for_evaluation.name, verdict.Likeness.of(drawings[0]), epochs, more_time, self.better_vae
        )
        lines = [*found, *self.more_of_the_verdict(model, drawings), remedy]
        tell("\n  ".join([f"Done, at step {model.step:,} of the transformer. Look at {sheet}.", *lines]))

    def run(self) -> StoredDalle:
        state = self.folder.state
        with self.folder.claimed():
            if not state.dataset:
                state.build_options = state.build_options or self.build_options()
                self.folder.save()
            self.begin("Building the dataset")
            dataset = self.material.build(state.build_options)
            if state.dataset not in ("", dataset):
                raise UserError(f"{self.folder.path} was begun on the dataset {state.dataset}. Choose another --out.")
            state.dataset = dataset
            self.folder.save()
            with only_warnings(), stop_requests(StopRequest(may_exit=self.may_exit)):
                self.prepare()
                model = self._train_transformer()
                assert isinstance(model, StoredDalle)
                self._conclude(model)
        return model
