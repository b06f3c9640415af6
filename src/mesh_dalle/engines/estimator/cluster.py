"""Where the estimator runs: this machine's CPU, its GPUs, or a TPU."""

import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from mesh_dalle import storage
from mesh_dalle.config.schema import NO_PATH
from mesh_dalle.engines.interface import ON_THE_CPU
from mesh_dalle.errors import UserError
from mesh_dalle.runtime import stack
from mesh_dalle.runtime.compat import short_errors, tf, tf2

_CONNECT_SECONDS = 10
_LIST_SECONDS = 30


@dataclass(frozen=True)
class Cluster:
    """The default is this machine's CPU, divided into as many devices as a mesh asks for."""

    devices: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()  # host:port of each gRPC worker, if the devices are not in this process
    is_tpu: bool = False
    kind: str = ""  # the name of the GPUs
    capability: int = 0  # the GPUs' least compute capability

    @property
    def size(self) -> int | None:
        return len(self.devices) or None

    @property
    def description(self) -> str:
        if not self.devices:
            return ON_THE_CPU
        return f"{self.size} TPU devices" if self.is_tpu else f"{self.size} x {self.kind or 'device'}"

    @property
    def master(self) -> str:
        return f"grpc://{self.workers[0]}" if self.workers else ""

    @property
    def home_device(self) -> str:
        """For what the mesh does not place, which TensorFlow would put on GPU 0 whether or not that was chosen."""
        return self.devices[0] if self.devices and not self.workers else ""

    def can_read(self, path: str) -> bool:
        return not (self.is_tpu and self.workers) or storage.is_remote(path) or path == NO_PATH

    def check_can_read(self, paths: Mapping[str, str | None]) -> None:
        on_disk = [f"{key} is {path}" for key, path in paths.items() if path and not self.can_read(path)]
        if on_disk:
            raise UserError(
                "\n  ".join(["A pod's workers cannot read this machine's disk. Use gs:// paths:", *on_disk])
            )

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

    def memory(self) -> int:
        """Of the smallest GPU. TensorFlow gives every generation of TPU the same figure, so that stays unknown."""
        if not self.kind:
            return 0
        with short_errors(), tf.Session(graph=tf.Graph()) as session:
            listed = session.list_devices()
        return min((each.memory_limit_bytes for each in listed if each.name.endswith(self.devices)), default=0)

    def find(self, kind: str) -> tuple[str, ...]:
        """The names of the devices of one kind, such as "TPU"."""
        config = self.session_config()
        config.ClearField("device_count")
        config.operation_timeout_in_ms = _LIST_SECONDS * 1000
        with short_errors(), tf.Session(self.master, tf.Graph(), config) as session:
            return tuple(device.name for device in session.list_devices() if device.device_type == kind)


def gpus(numbers: Sequence[int]) -> Cluster:
    present = tf.config.list_physical_devices("GPU")  # unlike a session, this opens none of them
    if max(numbers) >= len(present):
        otherwise = "leave out --engine estimator, or " if stack.IS_CURRENT else ""
        raise UserError(
            f"--gpu_ids: TensorFlow sees too few GPUs here ({len(present)}). Check the numbers with `nvidia-smi -L`. "
            f"If they are right, {otherwise}run:\n  {stack.pip_install(f'tensorflow[and-cuda]=={tf2.__version__}')}"
        )
    details = [tf.config.experimental.get_device_details(present[number]) for number in numbers]
    return Cluster(
        tuple(f"device:GPU:{number}" for number in numbers),
        kind=" and ".join(sorted({each.get("device_name", "") for each in details})),
        capability=min(each.get("compute_capability", [0])[0] for each in details),
    )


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
    if not devices or stack.IS_CURRENT:
        found = "is not one that Estimator can drive from here" if devices else "sees no TPU"
        remedy = "run on the TPU VM with --tpu local --engine xla" + (
            "" if stack.IS_CURRENT else f" on {stack.CURRENT}"
        )
        raise UserError(
            f"The TensorFlow {'at ' + cluster.master if workers else 'here'} {found}. Estimator needs "
            f"{stack.TENSORFLOW_2_15} and the build in a tpu-vm-tf-2.15 image, which installing tensorflow with pip "
            f"replaces. With any other image, {remedy}. See docs/install.md."
        )
    return replace(cluster, devices=devices, is_tpu=True)
