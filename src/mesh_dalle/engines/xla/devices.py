"""Finds the devices that JAX drives, and explains their errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata

import jax
from packaging.version import Version

from mesh_dalle.errors import Failure, UserError, is_out_of_memory, out_of_memory
from mesh_dalle.runtime import stack

_CUDNN, _LAST_OLD_CUDNN, _OLDEST_FOR_NEW_CUDNN = "nvidia-cudnn-cu12", "9.10.2.21", 7.5


def present(platform: str) -> tuple[list[jax.Device], str]:
    """The devices or, where there are none, JAX's reason."""
    try:
        return jax.devices(platform), ""
    except RuntimeError as error:
        return [], f"\nJAX says: {error}"


def _install_line(extra: str) -> str:
    return stack.pip_install(f"jax[{extra}]=={jax.__version__}")


def own(devices: Sequence[jax.Device]) -> list[jax.Device]:
    return [device for device in devices if device.process_index == jax.process_index()]


def gpus(numbers: Sequence[int]) -> list[jax.Device]:
    """With several hosts, each has hidden the GPUs that it was not given, and all that are left are used."""
    everywhere, reason = present("cuda")
    if max(numbers) >= len(here := own(everywhere)):
        raise UserError(
            f"--gpu_ids: JAX sees too few GPUs here ({len(here)}). Check the numbers with `nvidia-smi -L`. If they "
            f"are right, run this, with cuda12 for a driver older than 580:\n  {_install_line('cuda13')}{reason}"
        )
    chosen = everywhere if here != everywhere else [here[number] for number in numbers]
    _check_cudnn(own(chosen))
    return chosen


def capability(device: jax.Device) -> float:
    """A GPU's compute capability, or 0."""
    return float(getattr(device, "compute_capability", 0))


def _check_cudnn(chosen: Sequence[jax.Device]) -> None:
    for package in metadata.distributions(name=_CUDNN):
        old = [device for device in chosen if 0 < capability(device) < _OLDEST_FOR_NEW_CUDNN]
        if old and Version(package.version) >= Version("9.11"):
            raise UserError(
                f"cuDNN {package.version} has no convolutions for the {old[0].device_kind}. Run:\n"
                f"  {stack.pip_install(f'{_CUDNN}=={_LAST_OLD_CUDNN}')}"
            )


def tpus(hosts: int) -> list[jax.Device]:
    found, reason = present("tpu")
    if not found:
        raise UserError(
            f"--tpu local: JAX sees no TPU. On a machine that has one, run:\n  {_install_line('tpu')}{reason}"
        )
    if jax.process_count("tpu") != hosts:
        raise UserError(
            f"This TPU has {jax.process_count('tpu')} hosts, but {hosts} joined. Run the command on each of them, with "
            "--coordinator HOST:PORT --processes N --process-id I."
        )
    return found


def cpus(count: int, hosts: int) -> list[jax.Device]:
    here = jax.local_devices(backend="cpu")
    if count // hosts > len(here):
        raise UserError(
            f"The mesh takes {count} CPU devices, but JAX has already started in this process with {len(here)}. "
            f"Start again with JAX_NUM_CPU_DEVICES={count // hosts} in the environment."
        )
    each = [here] if hosts == 1 else [jax.local_devices(host, "cpu") for host in range(hosts)]
    return [device for devices in each for device in devices[: count // hosts]]


def memory(devices: Sequence[jax.Device]) -> int:
    """What JAX can allocate on the smallest, or 0 if it does not say."""
    return min(((device.memory_stats() or {}).get("bytes_limit", 0) for device in own(devices)), default=0)


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        message = f"XLA reports {str(error)[:1000]}"
        if is_out_of_memory(error) or str(error).startswith("RESOURCE_EXHAUSTED"):
            raise out_of_memory(message) from error
        raise Failure(message) from error
