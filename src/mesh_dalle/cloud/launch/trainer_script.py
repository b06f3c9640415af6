"""The shell script that installs and starts the trainer on one worker, for either kind of image."""

import shlex
from collections.abc import Sequence

from mesh_dalle.cloud.launch.job import CONFIG_FILE, REQUIREMENTS_FILE, VARIABLES_FILE, Submission
from mesh_dalle.cloud.launch.package import JAX_PYTHON
from mesh_dalle.cloud.service.order import Order
from mesh_dalle.cloud.service.state import COORDINATOR_PORT, WORKER_PORT

INSTALL_FAILED = 70
_LONG_JOB = 1000  # steps
_PIP = "python3 -m pip install --quiet --no-warn-script-location"


def _for_estimator(order: Order, hosts: Sequence[str]) -> tuple[str, list[str], list[str]]:
    environment, target = [], "local"
    if "-pod" in order.runtime:  # the worker on each host holds the chips, so the client must not
        environment = ["TPU_LOAD_LIBRARY=0", f"TPU_NAME={order.tpu.name}"]
        target = ",".join(f"grpc://{host}:{WORKER_PORT}" for host in hosts)
    elif order.runtime.endswith("-pjrt"):
        environment = ["NEXT_PLUGGABLE_DEVICE_USE_C_API=true", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH=/lib/libtpu.so"]
    return f"{_PIP} --user -r {REQUIREMENTS_FILE}", [*environment, "python3"], ["--tpu", target]


def _for_xla(hosts: Sequence[str], worker: int) -> tuple[str, list[str], list[str]]:
    """The image's Python is too old, so uv fetches another. The environment outlives the job, for a quick restart."""
    install = [
        f"{_PIP} --upgrade --target ../uv uv",  # since 23.04, Ubuntu refuses --user
        f"../uv/bin/uv venv --quiet --allow-existing --python {JAX_PYTHON} ../env",
        f"../uv/bin/uv pip install --quiet --python ../env -r {REQUIREMENTS_FILE}",
    ]
    meeting = ["--coordinator", f"{hosts[0]}:{COORDINATOR_PORT}", "--processes", str(len(hosts))]
    flags = ["--tpu", "local", *([*meeting, "--process-id", str(worker)] if len(hosts) > 1 else [])]
    return " && ".join(install), ["../env/bin/python"], flags


def trainer_script(order: Order, job: Submission, hosts: Sequence[str], worker: int) -> str:
    """`hosts` are the workers' addresses. `-m` finds the package in the current folder before any other copy."""
    install, python, flags = _for_xla(hosts, worker) if order.engine == "xla" else _for_estimator(order, hosts)
    arguments = ["-m", "mesh_dalle", f"train-{job.config.model_type}", "--model", CONFIG_FILE, *flags]
    arguments += ["--doctor"] * (job.config.train_steps >= _LONG_JOB)
    install += f" && . ./{VARIABLES_FILE}"
    return f"cd job && {install} || exit {INSTALL_FAILED}; exec env PYTHONUNBUFFERED=1 {shlex.join(python + arguments)}"
