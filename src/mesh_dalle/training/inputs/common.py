"""What the trainer and `evaluate` ask of either kind of model."""

import shlex
from abc import ABC, abstractmethod
from typing import Any

from mesh_dalle.config.schema import Config
from mesh_dalle.datasets.damage import DamagedShard
from mesh_dalle.datasets.splits import Counts, SplitFiles, Splits
from mesh_dalle.engines.interface import Engine
from mesh_dalle.errors import UserError
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runs.stored_model import StoredModel, differences
from mesh_dalle.training.assessment import Sheets


def own_config(run: StoredModel) -> str:
    return f"To carry on with its own config, give --model {shlex.quote(run.folder)}."


class Inputs(ABC):
    config: Config  # with absolute paths, and every size that the data and the VAE decide
    hides_words = False  # whether its tokenizer is an export's that does

    def __init__(self, config: Any, splits: Splits, resumed: StoredModel | None, init_from: StoredModel | None) -> None:
        self.splits, self.resumed, self.init_from = splits, resumed, init_from
        self.sources = [init_from] if init_from else []  # the other models that it reads
        self.facts: dict[str, Any] = {}  # for `run.json`
        self.config = self._complete(config)

    @abstractmethod
    def _complete(self, config: Any) -> Config: ...

    @abstractmethod
    def first_weights(self) -> Checkpoint | None:
        """An engine loads what this holds, and draws the other weights at random."""

    @abstractmethod
    def sheets(self, model: StoredModel, engine: Engine, split: SplitFiles, images: SplitFiles) -> Sheets:
        """`split` is what the model reads, and `images` what that was encoded from."""

    def check_continues(self, source: StoredModel, remedy: str) -> None:
        """That the source's weights fit this config, and mean the same with these inputs."""
        if changed := differences(self._architecture_of(source), self.config.architecture):
            match = f"{own_config(source)} Or" if source is self.resumed else "Match it, or"
            raise UserError("\n  ".join([f"{source.folder} holds another model. {match} {remedy}:", *changed]))

    def _architecture_of(self, source: StoredModel) -> dict[str, Any]:
        return source.config.architecture

    def encoded(
        self, split: SplitFiles, engine: Engine, examples: int | None = None, damaged: DamagedShard | None = None
    ) -> SplitFiles:
        """What the steps read for a split, as far as its first `examples`, with `damaged` mended if it can be."""
        if damaged:
            raise damaged
        return split

    def for_steps(
        self, engine: Engine, eval_examples: int | None = None, damaged: DamagedShard | None = None
    ) -> Splits:
        train, *mixed = (self.encoded(split, engine, None, damaged) for split in self.splits.for_training)
        held_out = self.splits.eval if eval_examples != 0 else None
        return Splits(train, held_out and self.encoded(held_out, engine, eval_examples, damaged), tuple(mixed))

    def write_parts(self) -> None:  # noqa: B027
        """Whatever else a new run's folder holds."""

    def note_data(self, data: Splits) -> None:  # noqa: B027
        """Whatever the run keeps about the data that its steps read."""

    @property
    def record_counts(self) -> Counts:
        uncounted = (split for split in self.splits.present if split.kind == "records" and not split.manifest)
        return {file.key: file.records for split in uncounted for file in split.files}
