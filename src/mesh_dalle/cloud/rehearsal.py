"""`--dry-run`: the requests and commands that would change something, from the code that builds the real ones."""

import json
import shlex

from mesh_dalle.accelerators import parse_accelerator
from mesh_dalle.cloud import package
from mesh_dalle.cloud.job import REQUIREMENTS_FILE, Job
from mesh_dalle.cloud.names import Tpu, endpoint
from mesh_dalle.cloud.order import Order, suitable_runtimes
from mesh_dalle.cloud.state import WORKER_PORT
from mesh_dalle.cloud.vm import ARCHIVE, Vm


def creation(order: Order, patience: float, *, choose_runtime: bool) -> list[str]:
    target = "nodes?nodeId" if order.queue is None else "queuedResources?queuedResourceId"
    others = ", ".join(suitable_runtimes(order.accelerator)[1:])
    return [
        *[f"# If the zone lacks this runtime, the first that it has of: {others}"] * choose_runtime,
        f"POST {endpoint()}/v2/{order.tpu.zone.path}/{target}={order.tpu.name}",
        json.dumps(order.body(patience), indent=2),
    ]


def _delete_request(tpu: Tpu, *, queued: bool) -> str:
    path = f"{tpu.zone.path}/queuedResources/{tpu.name}?force=true" if queued else tpu.path
    return f"DELETE {endpoint()}/v2/{path}"


def deletion(tpu: Tpu) -> list[str]:
    return [
        _delete_request(tpu, queued=False),
        "# or, if it came from a queued resource (shown with the name that --queued gives it):",
        _delete_request(tpu, queued=True),
    ]


def run(order: Order, job: Job, patience: float, *, choose_runtime: bool, keep: bool) -> list[str]:
    vm = Vm(order)
    workers = [f"WORKER_{host}_IP:{WORKER_PORT}" for host in range(parse_accelerator(order.accelerator).hosts)]
    return [
        "# Check whether the run has started, and if not, that its inputs are there:",
        *map(shlex.join, job.listings().values()),
        "# Unless the TPU exists, and after each preemption:",
        *creation(order.marked_as_made_by_run(), patience, choose_runtime=choose_runtime),
        f"# {ARCHIVE} holds the installed mesh_dalle package and these files:",
        *(f"# {name}\n{content.decode()}" for name, content in job.configs.items()),
        f"# {REQUIREMENTS_FILE}",
        *package.requirements(),
        "# Unless a trainer is running:",
        shlex.join(vm.copy_command()),
        shlex.join(vm.start_command(job, workers)),
        "# Until it ends, each time from where the log was left:",
        shlex.join(vm.report_command(0)),
        "# After each preemption:" if keep else "# After each preemption, and at the end:",
        _delete_request(order.tpu, queued=order.queue is not None),
    ]
