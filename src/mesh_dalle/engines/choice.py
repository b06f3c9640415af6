"""From `--engine`, `--gpu_ids` and `--tpu` to an engine. Loads no TensorFlow until that is settled."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from mesh_dalle.config.arguments import listed
from mesh_dalle.config.mesh import MAX_DEVICES
from mesh_dalle.config.validation import must_be
from mesh_dalle.errors import UserError
from mesh_dalle.runtime import stack
from mesh_dalle.runtime.processes import ALONE, Processes, Rendezvous

if TYPE_CHECKING:
    from mesh_dalle.engines.interface import Engine

_PCI_DEVICES, _GOOGLE = Path("/sys/bus/pci/devices"), "0x1ae0"
_TPU_IDS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083")
ENGINES = ("xla", "estimator")
GpuIds = Annotated[Sequence[str | int] | str | int | None, must_be("a list of GPUs' numbers")]
TpuName = Annotated[str, Field(min_length=1), must_be("'local', or a TPU's name")]
# As a scheduler or the user set it, before `hide_other_devices` narrows it.
_GRANTED_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")


def rendezvous(address: str | None, processes: int | None, process_id: int | None) -> Rendezvous | None:
    if address is None and processes is None and process_id is None:
        return None
    if address is None or processes is None or process_id is None:
        raise UserError("--coordinator, --processes and --process-id go together. Give all three, or none.")
    match = re.fullmatch(r"([-\w.]+|\[[\da-fA-F:]+\]):(\d{1,5})", address, re.ASCII)
    if not match or not 0 < int(match[2]) < 2**16:
        raise UserError(
            f"--coordinator {address}: write the first host's address and a free port, as in 10.0.0.2:8476."
        )
    if not 0 <= process_id < processes <= MAX_DEVICES:
        raise UserError(f"--process-id counts from 0 to one less than --processes, which is 1 to {MAX_DEVICES:,}.")
    return Rendezvous(address, processes, process_id)


def gpu_numbers(ids: Sequence[str | int]) -> list[int]:
    numbers = []
    for text in map(str, ids):
        match = re.fullmatch(r"/?(?:device:)?(?:GPU:)?(\d{1,4})", text, re.IGNORECASE | re.ASCII)
        if not match:
            raise UserError(f"--gpu_ids {text}: write the GPUs' numbers with spaces between, as in --gpu_ids 0 1.")
        numbers.append(int(match[1]))
    if len(set(numbers)) < len(numbers):
        raise UserError("--gpu_ids names a GPU twice.")
    return numbers


def found_devices() -> tuple[list[int], str | None]:
    """This machine's GPUs or TPU, as `--gpu_ids` and `--tpu` would name them."""
    from importlib import metadata  # which is slow to load

    listing = ""
    if shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    count = len(re.findall("^GPU ", listing, re.MULTILINE))
    if _GRANTED_GPUS is not None:
        count = min(count, len([name for name in _GRANTED_GPUS.split(",") if name.strip() not in ("", "-1")]))
    if count and stack.IS_CURRENT and not find_spec("jax_plugins"):
        raise UserError(
            f"This machine has a GPU, but JAX cannot drive it yet. Run this, with cuda12 for a driver older than 580:\n"
            f"  {stack.pip_install('jax[cuda13]==' + metadata.version('jax'))}\n"
            "To use the CPU instead, put CUDA_VISIBLE_DEVICES= before the command."
        )
    return list(range(count)), "local" if not count and _has_tpu() else None


def _has_tpu() -> bool:
    """By the PCI ids that JAX looks for."""
    files = ((device / "vendor", device / "device") for device in _PCI_DEVICES.glob("*"))
    return any(vendor.read_text().strip() == _GOOGLE and kind.read_text().strip() in _TPU_IDS for vendor, kind in files)


def hide_other_devices(gpus: Sequence[int], *, tpu: bool) -> list[int]:
    """For a process of our own, before CUDA starts: both libraries would open every GPU. Returns the new numbers."""
    names = [str(number) for number in gpus]
    if _GRANTED_GPUS is not None:
        granted = [name.strip() for name in _GRANTED_GPUS.split(",") if name.strip()]
        if max(gpus, default=-1) >= len(granted):
            raise UserError(
                f"--gpu_ids {max(gpus)}: CUDA_VISIBLE_DEVICES is {_GRANTED_GPUS!r}, which leaves {len(granted)} GPUs "
                "here, numbered from 0. Choose among those, or unset it."
            )
        names = [granted[number] for number in gpus]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    if not gpus and not tpu:
        os.environ["JAX_PLATFORMS"] = "cpu"  # or JAX takes the machine's TPU, which one process holds at a time
    return list(range(len(gpus)))


def engine_name(asked: str | None, *, gpus: bool = False, tpu: str | None = None, many_hosts: bool = False) -> str:
    """Estimator is the faster on a CPU, and the only one that drives another machine's TPU."""
    if many_hosts and (asked == "estimator" or not stack.IS_CURRENT):
        raise UserError(f"--coordinator needs the xla engine, and so {stack.CURRENT} and no --engine estimator.")
    asked = asked or ("xla" if many_hosts else None)
    if asked is None:
        return "xla" if stack.IS_CURRENT and (gpus or tpu == "local") else "estimator"
    if asked not in ENGINES:
        raise UserError(f"engine is {asked!r}, but must be {' or '.join(map(repr, ENGINES))}.")
    if asked == "xla" and not stack.IS_CURRENT:
        raise UserError(f"The xla engine needs mesh-dalle installed on {stack.CURRENT}. Here, use --engine estimator.")
    if asked == "xla" and tpu not in (None, "local"):
        raise UserError(
            "The xla engine drives only the TPU of the machine that it runs on. Run it on each of the TPU's hosts with "
            f"--tpu local, or drive a TensorFlow 2.15 pod from {stack.TENSORFLOW_2_15} with --engine estimator."
        )
    return asked


def tpu_workers(tpu: str | None) -> list[str] | None:
    """None without a TPU, and no workers for this machine's."""
    if tpu is None or tpu == "local":
        return None if tpu is None else []
    if "://" in tpu:
        return [address.strip().removeprefix("grpc://") for address in tpu.split(",")]
    from mesh_dalle.cloud.service.lookup import worker_addresses

    return worker_addresses(tpu)


def find_processes(name: str, meeting: Rendezvous | None, *, tpu: bool) -> Processes:
    """Before `open_engine`, since JAX cannot join other hosts once it has looked at its devices."""
    if name != "xla" or not (meeting or tpu):
        return ALONE
    from mesh_dalle.engines.xla import distributed

    return distributed.join(meeting) if meeting else distributed.join_tpu_slice()


def open_engine(
    name: str, gpus: Sequence[int] = (), tpu_workers: Sequence[str] | None = None, processes: Processes = ALONE
) -> "Engine":
    """On the CPU by default. An empty `tpu_workers` stands for this machine's TPU."""
    from mesh_dalle.runtime.compat import probe_devices

    if name == "xla" and gpus:
        from mesh_dalle.engines.xla import devices

        devices.present("cuda")  # first, or TensorFlow opens whichever cuDNN is on the library path, and JAX gets that
    probe_devices()
    if name == "xla":
        from mesh_dalle.engines.xla.engine import XlaEngine

        return XlaEngine(gpus, tpu=tpu_workers is not None, processes=processes)
    from mesh_dalle.engines.estimator import cluster
    from mesh_dalle.engines.estimator.engine import EstimatorEngine

    if tpu_workers is not None:
        return EstimatorEngine(cluster.tpu(tpu_workers))
    return EstimatorEngine(cluster.gpus(gpus) if gpus else cluster.Cluster(), gpus)


def engine_for_python(gpu_ids: GpuIds, tpu: str | None, engine: str | None) -> "Engine":
    """In someone else's process, whose environment stays as it is and which must outlive a failure."""
    gpus = gpu_numbers([] if gpu_ids is None else listed(gpu_ids))
    if gpus and tpu:
        raise UserError("gpu_ids and tpu are both given. Leave one out.")
    name, workers = engine_name(engine, gpus=bool(gpus), tpu=tpu), tpu_workers(tpu)
    if find_processes(name, None, tpu=bool(tpu)).count > 1:
        raise UserError("tpu is a slice of several hosts, which the Python API does not drive. Use the commands.")
    return open_engine(name, gpus, workers)


def check_can_export_to_jax() -> None:
    if not stack.IS_CURRENT:
        raise UserError(f"--portable needs mesh-dalle installed on {stack.CURRENT}, where this same run will open.")


def jax_exporter() -> ModuleType:
    check_can_export_to_jax()
    from mesh_dalle.engines.xla import portable

    return portable
