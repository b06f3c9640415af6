"""The XLA engine."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import jax
import numpy as np
from jax.experimental import mesh_utils

from mesh_dalle.config.mesh import MeshPlan, choose_mesh
from mesh_dalle.config.schema import Config
from mesh_dalle.engines.interface import BFLOAT16_GPUS, ON_THE_CPU, BatchesFromStep, Engine, Job, Runner, Trainer
from mesh_dalle.engines.xla import cache, devices
from mesh_dalle.engines.xla.runner import XlaRunner
from mesh_dalle.engines.xla.trainer import XlaTrainer
from mesh_dalle.engines.xla.variables import DeviceVariables
from mesh_dalle.errors import UserError
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runtime.compat import tf
from mesh_dalle.runtime.processes import ALONE, Processes


def keep_tensorflow_on_the_cpu() -> None:
    # Translating a step starts TensorFlow's eager runtime, which would take the memory of every GPU. If that is
    # running already, it is the calling program's, and so are its devices.
    with suppress(RuntimeError):
        tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))


def mesh_of(plan: MeshPlan, chosen: Sequence[jax.Device], *, is_whole: bool) -> jax.sharding.Mesh:
    """JAX orders the devices of a whole TPU so that those that sum together are wired neighbours."""
    sizes = list(plan.axes.values())
    if not is_whole:
        return jax.sharding.Mesh(np.reshape(np.array(chosen), sizes), tuple(plan.axes))
    grid = mesh_utils.create_device_mesh(sizes, chosen, allow_split_physical_axes=True)
    return jax.sharding.Mesh(grid, tuple(plan.axes))


class XlaEngine(Engine):
    def __init__(self, gpus: Sequence[int] = (), *, tpu: bool = False, processes: Processes = ALONE) -> None:
        keep_tensorflow_on_the_cpu()
        # GPU hosts share out the autotuning. Only the first fills its cache, and would leave the others waiting.
        if not gpus or processes.count == 1:
            cache.turn_on()
        self.is_tpu, self.gpus = tpu, gpus
        self._use(devices.tpus(processes.count) if tpu else devices.gpus(gpus) if gpus else [], processes)

    def _use(self, accelerators: list[jax.Device], processes: Processes) -> None:
        self._devices, self.processes = accelerators, processes
        self.device_count = len(accelerators) or None
        self.device_kind = " and ".join(sorted({device.device_kind for device in accelerators}))
        self.has_bfloat16 = self.is_tpu or min(map(devices.capability, accelerators), default=0) >= BFLOAT16_GPUS
        where = f"{self.device_count} x {self.device_kind}" if accelerators else ON_THE_CPU
        hosts = f", on {processes.count} hosts" if processes.count > 1 else ""
        self.description = f"{where}{hosts}, through XLA"

    def device_memory(self) -> int:
        return devices.memory(self._devices)

    def alone(self) -> Engine:
        if self.processes.count == 1:
            return self
        jax.local_devices()  # JAX starts on all hosts together, and one may have nothing else to do with it
        engine = copy.copy(self)
        engine._use(devices.own(self._devices), ALONE)
        return engine

    def _job_on_cpus(self, config: Config, training: bool) -> Job:
        hosts = self.processes.count
        plan = choose_mesh(config, None if config.mesh_shape else hosts, training=training)
        if plan.devices % hosts:
            raise UserError(f"mesh_shape {plan.shape} does not divide among {hosts} hosts. Change it, or --processes.")
        # JAX fixes the number of CPU devices when it first runs anything, which may be a smaller job than this.
        if plan.devices // hosts > max(1, jax.config.values["jax_num_cpu_devices"]):
            with suppress(RuntimeError):  # `devices.cpus` explains it
                jax.config.update("jax_num_cpu_devices", plan.devices // hosts)
        return Job(config, plan)

    def job(self, config: Config, *, training: bool = True) -> Job:
        job = super().job(config, training=training) if self._devices else self._job_on_cpus(config, training)
        if self.processes.count == 1:
            return job
        by_batch = jax.NamedSharding(self.mesh(job.plan), jax.P(job.plan.rules.get("batch_dim")))
        places = by_batch.addressable_devices_indices_map((job.plan.ways("batch_dim"),)).values()
        return replace(job, own_parts=tuple(sorted({index[0].start or 0 for index in places if index})))

    def mesh(self, plan: MeshPlan) -> jax.sharding.Mesh:
        chosen = self._devices or devices.cpus(plan.devices, self.processes.count)
        return mesh_of(plan, chosen, is_whole=not self._devices or len(chosen) >= jax.device_count())

    def trainer(self, job: Job, batches: BatchesFromStep, init_from: Checkpoint | None = None) -> Trainer:
        return XlaTrainer(job, DeviceVariables(self.mesh(job.plan), self.processes), batches, init_from)

    def runner(self, job: Job, checkpoint: Checkpoint) -> Runner:
        return XlaRunner(job, DeviceVariables(self.mesh(job.plan), self.processes), checkpoint)
