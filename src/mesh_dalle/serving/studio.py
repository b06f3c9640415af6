"""The served models, and the one thread that draws with them. Orders that wait together share a batch."""

import asyncio
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mesh_dalle.config.sampling import Sampling
from mesh_dalle.engines.interface import Engine
from mesh_dalle.errors import UserError
from mesh_dalle.inference.arrays import Picture
from mesh_dalle.inference.model import Model
from mesh_dalle.inference.watching import Watched
from mesh_dalle.runs import checkpoints
from mesh_dalle.runs.info import model_folder
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.console import collected_warnings
from mesh_dalle.serving import limits

FEW, BATCH, EXAMPLES = 4, 32, 6
_PATIENCE = 0.5  # of the last batch's time, for which its clients are awaited


class Served(NamedTuple):
    model: Model
    path: str  # that names these very weights to `sample`
    examples: list[str]


class Drawing(NamedTuple):
    images: np.ndarray
    warnings: list[str]
    served: Served


@dataclass(eq=False)
class Order:
    name: str  # the model's
    prompt: str
    sampling: Sampling
    inpaint: Picture | None = None
    mask: Picture | None = None
    answer: Future[Drawing] = field(default_factory=Future)

    def __post_init__(self) -> None:
        if self.sampling.candidates > limits.PICTURES:
            raise UserError(f"That is {self.sampling.candidates:,} pictures. A request may have {limits.PICTURES}.")
        if (length := max(len(self.prompt), len(self.sampling.negative_prompt))) > limits.PROMPT:
            raise UserError(f"The prompt has {length:,} characters. It may have {limits.PROMPT:,}.")

    @property
    def kind(self) -> tuple[str, bool]:
        """Orders of one kind run the same program."""
        return self.name, self.sampling.needs_second_pass


class Studio:
    def __init__(self, engine: Engine, settings: Mapping[str, Any], flags: Sequence[str] = ()) -> None:
        """`flags` give `sample` the same devices and settings."""
        self._engine, self._settings, self.flags = engine, {"predict_batch_size": BATCH, **settings}, flags
        self.names: list[str] = []  # of those that draw, or will once they have a checkpoint
        self.loaded: dict[str, Served] = {}
        self.watched: dict[str, Watched] = {}
        self._worker, self._changed = ThreadPoolExecutor(1), threading.Condition()
        self._waiting: list[Order] = []
        self._expected, self._until = 0, 0.0

    def add(self, name: str, source: StoredModel | None = None) -> None:
        if watched := Watched.at(name):
            self.watched[name] = watched
        if not watched or "Transformer" in watched.stages:
            self.names.append(name)
            if not watched or checkpoints.steps_in(model_folder(name)):
                self._load(name, source)

    def _load(self, name: str, source: StoredModel | None = None) -> Served:
        source, old = source or StoredModel.open(name), self.loaded.get(name)
        model = Model(source, self._engine, self._settings)
        examples = model.example_prompts(EXAMPLES)
        model.close()  # of the graph that may have written them
        model.warm_up(FEW)
        path = f"{source.folder}/model.ckpt-{source.step}" if source.info.kind == "run" else name
        self.loaded[name] = Served(model, path, examples)
        if old:
            old.model.close()
        return self.loaded[name]

    async def load_newest(self, name: str) -> Served:
        if name not in self.names or name not in self.watched:
            raise UserError(f"{name} is not a transformer's run, so it has no checkpoint to draw with.")
        if not checkpoints.steps_in(model_folder(name)):
            raise UserError(f"{name} has no checkpoint of its transformer yet.")
        return await asyncio.wrap_future(self._worker.submit(self._load, name))

    def served(self, name: str) -> Served:
        if name not in self.loaded:
            raise UserError("No checkpoint is loaded yet. Once a transformer has saved one, load it under Watch.")
        return self.loaded[name]

    async def draw(self, order: Order) -> Drawing:
        self.served(order.name)
        with self._changed:
            if sum(each.sampling.candidates for each in (*self._waiting, order)) > limits.WAITING:
                raise limits.Busy(f"The queue is full: it holds {limits.WAITING} pictures. Try again in a moment.")
            self._waiting.append(order)
            self._changed.notify()
        self._worker.submit(self._draw_next)
        return await asyncio.wrap_future(order.answer)

    def _take(self) -> list[Order]:
        """The oldest, and those of its kind that fit beside it."""

        def is_ready() -> bool:
            return len(self._waiting) >= self._expected or sum(x.sampling.candidates for x in self._waiting) >= room

        room, taken = self._settings["predict_batch_size"], list[Order]()
        with self._changed:
            # Clients that were answered together come back one by one. Starting at the first would split them.
            self._changed.wait_for(lambda: not self._waiting or is_ready(), self._until - time.monotonic())
            for order in self._waiting.copy():
                if not taken or (order.kind == taken[0].kind and order.sampling.candidates <= room):
                    taken.append(order)
                    self._waiting.remove(order)
                    room -= order.sampling.candidates
        return [order for order in taken if order.answer.set_running_or_notify_cancel()]

    def _draw_next(self) -> None:
        if not (orders := self._take()):
            return
        started, served, requests, warnings = time.monotonic(), self.loaded[orders[0].name], {}, {}
        model = served.model
        for order in orders:
            try:
                with collected_warnings() as warnings[order]:
                    kept = model.keeping(None, None, order.inpaint, order.mask)
                    requests[order] = model.request([order.prompt], order.sampling, kept)
            except Exception as error:  # which is its own client's alone
                order.answer.set_exception(error)
        try:
            drawn = model.draw_together(list(requests.values())) if requests else []
        except Exception as error:
            for order in requests:
                order.answer.set_exception(error)
            return
        now = time.monotonic()
        self._expected, self._until = len(orders) + len(self._waiting), now + _PATIENCE * (now - started)
        for order, images in zip(requests, drawn, strict=True):
            order.answer.set_result(Drawing(images, warnings[order], served))

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        for served in self.loaded.values():
            served.model.close()
