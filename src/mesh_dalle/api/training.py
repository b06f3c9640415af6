"""`mesh_dalle.train`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from mesh_dalle import storage
from mesh_dalle.config.arguments import CallersError, Path, Switch, public
from mesh_dalle.config.loading import Keywords
from mesh_dalle.config.schema import Config
from mesh_dalle.config.validation import must_be
from mesh_dalle.engines import choice
from mesh_dalle.engines.interface import Engine
from mesh_dalle.errors import Interrupted
from mesh_dalle.inference.model import Model
from mesh_dalle.runs import best
from mesh_dalle.runs.history import config_named
from mesh_dalle.runs.logs import LogListener
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.runtime.console import say
from mesh_dalle.training import trainer
from mesh_dalle.training.signals import StopRequest

OnLog = Annotated[Callable[[int, dict[str, Any]], object], must_be("a function of (step, figures)")]


class _Callback:
    """What `on_log` raises is kept until the work is saved."""

    def __init__(self, on_log: OnLog | None, stop: StopRequest) -> None:
        self._on_log, self._stop = on_log, stop
        self.error: BaseException | None = None

    def metrics(self, kind: str, step: int, values: Mapping[str, Any]) -> None:
        if kind != "train" or self._on_log is None or self.error:
            return
        try:
            answer = self._on_log(step, dict(values))
        except (Exception, SystemExit) as error:
            self.error, answer = error, True
        # Only True: a lambda that ends in `file.write(...)` or a plot returns something truthy by accident.
        if answer is True or answer is np.True_:
            self._stop.made = True

    def picture(self, name: str, step: int, png: bytes) -> None:
        pass


def run_training(
    config: Config,
    engine: Engine,
    confirm_new: Callable[[str], None] | None,
    stop: StopRequest | None = None,
    listeners: Sequence[LogListener] = (),
    check_devices: Callable[[str], object] | None = None,
) -> StoredModel:
    """`train` without loading the result, for the commands, which own their process and may be one host of many."""
    run = trainer.train(config, engine, confirm_new, stop, listeners, check_devices)
    say(f"{run.folder} holds the run at step {run.step:,}: checkpoints, config.json and metrics.jsonl.")
    if config.keep_best and (kept := best.read(run.folder)):
        say(f"The best {kept.metric}, {kept.value:.4g}, is that of {run.folder}/model.ckpt-{kept.step}.")
    return run


@public()
def train(
    config: Annotated[Path | Mapping[str, Any], must_be("a name, a path or a dict of keys")],
    *,
    on_log: OnLog | None = None,
    new: Switch = False,
    gpu_ids: choice.GpuIds = (),
    tpu: choice.TpuName | None = None,
    engine: str | None = None,
    **settings: Any,
) -> Model:
    """Trains a VAE or a transformer, or carries on with it. `config` is a name, a path or a dict of keys.

    `settings` are config keys too, and win. `on_log(step, figures)` gets each line of metrics.jsonl, and may return
    True to save and stop. `new=True` deletes the run at `model_path` first, without asking.
    """
    given = dict(config) if isinstance(config, Mapping) else os.fspath(config)
    checked = config_named(given, Keywords.of(settings))
    confirm_new = (lambda folder: None) if new else None
    devices, stop = choice.engine_for_python(gpu_ids, tpu, engine), StopRequest(may_exit=False)
    folder = storage.absolute(checked.model_path)  # `on_log` may change the current folder
    callback, stopped = _Callback(on_log, stop), "Stopped, with the last step saved."
    try:
        run_training(checked, devices, confirm_new, stop, [callback])
    except Interrupted as interruption:
        stopped = str(interruption)
        if not stop.made:
            raise
        if not stop.by_signal:
            say(stopped)
    if callback.error:
        raise CallersError(callback.error)
    stop.raise_if_signalled(stopped)
    return Model(StoredModel.open(folder), devices)
