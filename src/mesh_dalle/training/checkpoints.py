"""The TensorFlow checkpoints in a folder: which are whole, and how they are added and dropped.

TensorFlow writes a checkpoint's `.index` file last, with a checksum for every tensor. So one that has an index and
reads to the end is whole, whatever happened to the process or the disk.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mesh_dalle import storage
from mesh_dalle.compat import tf
from mesh_dalle.console import warn
from mesh_dalle.errors import UserError
from mesh_dalle.training.optimizer import AVERAGE_SUFFIX, STATE_MARK

_STATE_FILE = "checkpoint"  # tells the estimator which one to restore
_FILE = re.compile(r"model\.ckpt-(\d+)(\.index|\.data-\d+-of-\d+|_temp.*|\.index\.tempstate.*)")
_DAMAGE = (tf.errors.DataLossError, tf.errors.OutOfRangeError, tf.errors.NotFoundError, IndexError, RuntimeError)


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    step: int
    averaged: bool = False  # whether its weights are read from their moving average

    @property
    def prefix(self) -> str:
        return storage.join(self.folder, f"model.ckpt-{self.step}")

    def name_of(self, weight: str) -> str:
        return weight + AVERAGE_SUFFIX if self.averaged else weight

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        reader = tf.train.NewCheckpointReader(self.prefix)
        for name in sorted(reader.get_variable_to_shape_map()):
            if STATE_MARK not in name and name != "global_step":
                yield name, reader.get_tensor(self.name_of(name))

    def is_whole(self) -> bool:
        try:
            reader = tf.train.NewCheckpointReader(self.prefix)
            for name in reader.get_variable_to_shape_map():
                reader.get_tensor(name)
            return bool(reader.get_tensor("global_step") == self.step)
        except _DAMAGE:
            return False
        except tf.errors.OpError as error:
            # The reader drops the status code. A network failure must not pass for damage, which gets deleted.
            if re.search("sstable|block|checksum|corrupt|No such file", error.message, re.IGNORECASE):
                return False
            raise


def steps_in(folder: str) -> list[int]:
    matches = (_FILE.fullmatch(name) for name in storage.names(folder))
    return sorted(int(match[1]) for match in matches if match and match[2] == ".index")


def newest_whole(folder: str) -> int | None:
    """Its step. None if no checkpoint was ever finished."""
    for step in reversed(steps_in(folder)):
        if Checkpoint(folder, step).is_whole():
            return step
        warn(f"the checkpoint of step {step:,} in {folder} is damaged; looking for the newest whole one before it.")
    if storage.exists(storage.join(folder, _STATE_FILE)):
        raise UserError(f"{folder} has no whole checkpoint left. Restore one from a copy, or train afresh with --new.")
    return None


def keep_only(folder: str, steps: list[int]) -> None:
    """Points the estimator at the last of `steps`, then deletes all others and what unfinished saves left."""
    if steps:
        names = [f'"model.ckpt-{step}"' for step in steps]
        lines = [f"model_checkpoint_path: {names[-1]}", *(f"all_model_checkpoint_paths: {name}" for name in names)]
        storage.write_bytes(storage.join(folder, _STATE_FILE), "".join(f"{line}\n" for line in lines).encode())
    else:
        storage.remove(storage.join(folder, _STATE_FILE))
    for name in reversed(storage.names(folder)):  # an index goes before its data
        match = _FILE.fullmatch(name)
        if match and (int(match[1]) not in steps or "temp" in match[2]):
            storage.remove(storage.join(folder, name))


def write(folder: str, step: int, weights: Mapping[str, np.ndarray]) -> None:
    tensors = {**weights, "global_step": np.array(step, np.int64)}
    with tf.Graph().as_default(), tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
        feeds = [tf.placeholder(x.dtype) for x in tensors.values()]
        save = tf.raw_ops.SaveV2(
            prefix=Checkpoint(folder, step).prefix,
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=feeds,
        )
        session.run(save, dict(zip(feeds, tensors.values(), strict=True)))
    keep_only(folder, [step])
