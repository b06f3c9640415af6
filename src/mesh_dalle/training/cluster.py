"""Where a job runs: this machine's CPU, its GPUs, or a TPU."""

import re
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from mesh_dalle.compat import short_errors, tf
from mesh_dalle.errors import UserError

_CONNECT_SECONDS = 10
_LIST_SECONDS = 30


@dataclass(frozen=True)
class Cluster:
    """The default is this machine's CPU, divided into as many devices as a mesh asks for."""

    devices: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()  # host:port of each gRPC worker, if the devices are not in this process
    is_tpu: bool = False

    @property
    def size(self) -> int | None:
        return len(self.devices) or None

    @property
    def description(self) -> str:
        if not self.devices:
            return "the CPU, as neither --tpu nor --gpu_ids is given"
        return f"{self.size} TPU devices" if self.is_tpu else ", ".join(self.devices)

    @property
    def master(self) -> str:
        return f"grpc://{self.workers[0]}" if self.workers else ""

    def device_names(self, count: int) -> list[str]:
        # With an empty name, Mesh-TensorFlow trains the saved variables themselves instead of a copy.
        return list(self.devices) or ([""] if count == 1 else [f"device:CPU:{index}" for index in range(count)])

    def session_config(self, devices: int = 1) -> tf.ConfigProto:
        config = tf.ConfigProto(allow_soft_placement=True)
        rewrites = config.graph_options.rewrite_options
        # It turns chains of additions into AddN, whose order of summation varies with the timing of threads.
        rewrites.arithmetic_optimization = rewrites.OFF
        rewrites.meta_optimizer_iterations = rewrites.ONE
        if not self.devices and not self.workers:
            config.device_count.update({"CPU": devices, "GPU": 0})
        if self.workers:
            config.cluster_def.CopyFrom(tf.train.ClusterSpec({"worker": list(self.workers)}).as_cluster_def())
            config.isolate_session_state = True
        return config

    def find(self, kind: str) -> tuple[str, ...]:
        """The names of the devices of one kind, such as "TPU"."""
        config = self.session_config()
        config.ClearField("device_count")
        config.operation_timeout_in_ms = _LIST_SECONDS * 1000
        with short_errors(), tf.Session(self.master, tf.Graph(), config) as session:
            return tuple(device.name for device in session.list_devices() if device.device_type == kind)


def gpus(ids: Sequence[str]) -> Cluster:
    present, names = Cluster().find("GPU"), []
    for text in ids:
        match = re.fullmatch(r"/?(?:device:)?(?:GPU:)?(\d{1,4})", text, re.IGNORECASE | re.ASCII)
        if not match or int(match[1]) >= len(present):
            raise UserError(f"--gpu_ids {text}: TensorFlow sees {len(present)} GPUs here, named from device:GPU:0 up.")
        names.append(f"device:GPU:{int(match[1])}")
    if len(set(names)) < len(names):
        raise UserError("--gpu_ids names a GPU twice.")
    return Cluster(tuple(names))


def _check_reachable(address: str) -> None:
    # TPUEstimator would retry a silent worker for a whole day. A gRPC server speaks first, so listen for that.
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise UserError(f"--tpu: {address!r} needs a host and a port, as in grpc://10.0.0.2:8470.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as connection:
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            if connection.recv(4, socket.MSG_WAITALL)[3:] != b"\x04":  # the type of an HTTP/2 SETTINGS frame
                raise OSError("what answers is not a gRPC server")
    except OSError as error:
        raise UserError(
            f"Cannot reach the TPU worker at {address} ({error}). Run this inside the TPU's network, and check that "
            "it has a -pod runtime. On a single TPU VM, use --tpu local."
        ) from error


def remote(workers: Sequence[str]) -> Cluster:
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(_check_reachable, workers))
    return Cluster(workers=tuple(workers))


def tpu(workers: Sequence[str]) -> Cluster:
    """With no workers, the TPU of this machine."""
    cluster = remote(workers) if workers else Cluster()
    devices = cluster.find("TPU")
    if not devices:
        raise UserError(
            f"The TensorFlow {'at ' + cluster.master if workers else 'here'} sees no TPU. Only the build in a TPU VM's "
            "tpu-vm-tf-2.15 image can drive one, and installing tensorflow with pip replaces it. See docs/tpu.md."
        )
    return replace(cluster, devices=devices, is_tpu=True)
