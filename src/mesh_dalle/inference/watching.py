"""The curves and the latest sheets of a run, or of a folder of `train`, while another process trains there."""

import logging
import threading
from contextlib import suppress

from tensorboard.backend.event_processing import directory_watcher, event_accumulator

from mesh_dalle import storage
from mesh_dalle.datasets.build.workspace import JOB_FILE
from mesh_dalle.runs import hub
from mesh_dalle.runs.info import read_info, split_step

Curves = dict[str, list[tuple[int, float]]]  # by tag, such as train/loss

_KEPT = {event_accumulator.SCALARS: 500, event_accumulator.IMAGES: 1}  # an even sample, and always the last
_SHEETS = ("samples", "reconstructions")
logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of every resumed run


class Watched:
    """Each look reads only what TensorBoard's events have gained since the last."""

    def __init__(self, folder: str, runs: dict[str, str]) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._events = {name: event_accumulator.EventAccumulator(run, _KEPT) for name, run in runs.items()}
        self.stages = list(runs)

    @classmethod
    def at(cls, path: str) -> "Watched | None":
        """None for what cannot change: an export, or one checkpoint."""
        if path.startswith(hub.PREFIX) or split_step(path)[1] is not None:
            return None
        if storage.exists(storage.join(folder := storage.absolute(path), JOB_FILE)):
            return cls(folder, {"VAE": storage.join(folder, "vae"), "Transformer": storage.join(folder, "dalle")})
        if (info := read_info(folder)) and info.kind == "run":
            return cls(folder, {"Transformer" if info.vae_fingerprint else "VAE": folder})
        return None

    def look(self) -> tuple[dict[str, Curves], dict[str, bytes]]:
        """Each stage's curves, and the PNG of each sheet."""
        curves, sheets = {}, dict[str, bytes]()
        with self._lock:
            for stage, events in self._events.items():
                with suppress(directory_watcher.DirectoryDeletedError):  # a stage that has not begun
                    events.Reload()
                tags = events.Tags()
                curves[stage] = {tag: [(x.step, x.value) for x in events.Scalars(tag)] for tag in tags["scalars"]}
                sheets |= {tag: events.Images(tag)[-1].encoded_image_string for tag in tags["images"]}
        for name in _SHEETS if len(self.stages) > 1 else ():
            if storage.exists(file := storage.join(self._folder, f"{name}.png")):
                sheets[name] = storage.read_bytes(file)
        return curves, dict(sorted(sheets.items(), reverse=True))
