"""The TPU compiler, in an environment of its own: it cannot be installed beside TensorFlow 2.15."""

import hashlib
import json
import os
import platform
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import filelock
import uv

from mesh_dalle.accelerators import Accelerator
from mesh_dalle.console import say
from mesh_dalle.errors import Failure, UserError

SCRIPT = Path(__file__).with_name("libtpu_main.py")
# The script uses JAX's internals, so every version is fixed.
_PACKAGES = (
    *("jax==0.10.2", "jaxlib==0.10.2", "libtpu==0.0.42.1"),
    *("ml-dtypes==0.7.0", "numpy==2.4.6", "opt-einsum==3.4.0", "scipy==1.17.1"),
)
# For any of the TPU_ settings that is missing, libtpu would ask the cloud's metadata server.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # it only compiles, so a trainer may hold this machine's TPU meanwhile
    "JAX_PLATFORMS": "cpu",
}


@dataclass(frozen=True)
class Account:
    """For one device. A loop's body is counted once. A program that does not fit has no costs."""

    fits: bool
    memory_bytes: int
    flops: float | None = None
    bytes_moved: float | None = None
    refusal: str = ""


def _call(what: str, command: list[str | Path], environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        cause = "It was killed, most likely for lack of memory." if done.returncode == -9 else done.stderr[-2000:]
        raise Failure(f"{what} failed. {cause.strip()}")
    return done.stdout


def interpreter() -> Path:
    """The environment's Python. The first call installs it, under the user's cache folder."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UserError("The TPU compiler exists only for Linux on x86-64. Run plan on such a machine.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mesh-dalle"
    folder = cache / f"compiler-{hashlib.sha256(' '.join(_PACKAGES).encode()).hexdigest()[:12]}"
    python, ready = folder / "bin" / "python", folder / "ready"
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not (ready.exists() and python.exists()):
            say(f"Installing the TPU compiler in {folder}. This happens once, and needs the network.")
            what, program = "Installing the TPU compiler", uv.find_uv_bin()
            _call(what, [program, "venv", "--clear", "--no-project", "--python", "3.11", folder])
            _call(what, [program, "pip", "install", "--python", python, "--no-deps", *_PACKAGES])
            ready.touch()
    return python


def compile_for(accelerator: Accelerator, program: bytes) -> Account:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("TPU_", "XLA_", "JAX_"))}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "step.hlo")
        file.write_bytes(program)
        command: list[str | Path] = [interpreter(), "-I", SCRIPT, accelerator.topology, str(accelerator.devices), file]
        return Account(**json.loads(_call("The TPU compiler", command, inherited | OFFLINE).splitlines()[-1]))
