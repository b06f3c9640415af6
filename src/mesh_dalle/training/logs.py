"""A run's records for people: `metrics.jsonl`, `evaluations.jsonl` and TensorBoard events."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mesh_dalle import storage
from mesh_dalle.compat import tf
from mesh_dalle.sheets import png_bytes

_FILES = {"train": "metrics.jsonl", "eval": "evaluations.jsonl"}


def _trim(path: str, last_step: int) -> int:
    """Drops torn lines, and those of steps that will be trained again. Returns the last step that is left, or 0."""
    kept = []
    for line in storage.read_bytes(path).split(b"\n"):
        try:
            if json.loads(line)["step"] <= last_step:
                kept.append(line + b"\n")
        except ValueError:
            continue
    storage.write_bytes(path, b"".join(kept))
    return json.loads(kept[-1])["step"] if kept else 0


class Logs:
    def __init__(self, folder: str, step: int) -> None:
        self._paths = {kind: storage.join(folder, name) for kind, name in _FILES.items()}
        self.last_step = {kind: _trim(path, step) if storage.exists(path) else 0 for kind, path in self._paths.items()}
        with tf.Graph().as_default():
            self._events = tf.summary.FileWriter(folder)
        self._events.add_session_log(tf.SessionLog(status=tf.SessionLog.START), step + 1)  # TensorBoard trims too

    def figures(self, kind: str, step: int, values: Mapping[str, Any]) -> None:
        with storage.open_file(self._paths[kind], "ab") as file:
            file.write(json.dumps({"step": step, **values}).encode() + b"\n")
        self.last_step[kind] = step
        numbers = {name: value for name, value in values.items() if not isinstance(value, str)}
        self._add(step, [tf.Summary.Value(tag=f"{kind}/{name}", simple_value=x) for name, x in numbers.items()])

    def picture(self, name: str, step: int, image: np.ndarray) -> None:
        height, width, channels = image.shape
        png = tf.Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=png_bytes(image))
        self._add(step, [tf.Summary.Value(tag=name, image=png)])

    def _add(self, step: int, values: list[tf.Summary.Value]) -> None:
        self._events.add_summary(tf.Summary(value=values), step)
        self._events.flush()

    def close(self) -> None:
        self._events.close()
