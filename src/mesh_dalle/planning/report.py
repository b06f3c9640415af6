"""What a config would cost on an accelerator, and what to change if it does not fit."""

import shlex
from dataclasses import dataclass

from mesh_dalle.config import memory, sizes
from mesh_dalle.config.accelerators import Accelerator, peak_flops
from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.memory import GIB
from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.config.schema import Config
from mesh_dalle.planning import costs
from mesh_dalle.planning.measures import measure
from mesh_dalle.runtime.console import duration


@dataclass(frozen=True)
class Report:
    """Memory, FLOPs and bytes are for one device and one step. None: unknown, or it does not fit."""

    accelerator: str
    devices: int
    mesh_shape: str
    layout: str
    microbatches: int
    parameters: int
    parameters_by_split: dict[str, int]  # by the mesh axes that split them
    parameters_per_device: int
    fits: bool
    memory_bytes: int
    min_memory_bytes: int
    state_bytes: int  # weights and optimizer state, which are part of `memory_bytes`
    capacity_bytes: int
    model_flops: float
    optimizer_flops: float  # Muon's, which are not among the useful ones
    compiled_flops: float | None
    bytes_moved: float | None
    bytes_sent: float
    communication_seconds: float
    min_step_seconds: float | None
    min_run_seconds: float | None
    min_cost: float | None
    compiler: str | None
    estimates: list[str]  # the keys whose values are neither a compiler's nor a bound
    assumed: dict[str, int]
    settings: list[str] | None  # the flags that --fit chose
    advice: list[str]

    def _marked(self, key: str, text: str) -> str:
        return f"{text} (estimate)" if key in self.estimates else text

    def text(self) -> str:
        splits = ", ".join(f"{count:,} {how}" for how, count in self.parameters_by_split.items())
        used = f"{self.memory_bytes / GIB:,.1f} of {self.capacity_bytes / GIB:.0f} GiB"
        rows = {
            "accelerator": f"{self.accelerator}, {self.devices:,} devices",
            "mesh": f"{self.mesh_shape}, with layout {self.layout}",
            "microbatches": f"{self.microbatches:,}",
            "parameters": f"{self.parameters:,}: {splits}",
            "For each device and step:": "",
            "parameters held": f"{self.parameters_per_device:,}; {self.state_bytes / GIB:,.2f} GiB with the optimizer",
            "memory": f"{self._marked('memory_bytes', used)}, and at least {self.min_memory_bytes / GIB:,.1f}",
            "fits": self._marked("fits", "yes" if self.fits else "NO"),
            "useful FLOPs": f"{self.model_flops / 1e12:,.3g} TFLOP",
        }
        if self.optimizer_flops:
            rows["Muon's FLOPs"] = f"{self.optimizer_flops / 1e12:,.3g} TFLOP besides"
        if self.compiled_flops:
            ratio = f"{self.compiled_flops / self.model_flops:.2f} times as many, by the {self.compiler} compiler"
            rows["compiled FLOPs"] = f"{self.compiled_flops / 1e12:,.3g} TFLOP, {ratio}"
        if self.bytes_moved:
            rows["bytes moved"] = self._marked("bytes_moved", f"{self.bytes_moved / 1e9:,.1f} GB")
        if self.bytes_sent:
            rows["communication"] = f"{self.bytes_sent / 1e9:,.3g} GB, so at least {self.communication_seconds:.3g} s"
        if self.min_step_seconds and self.min_run_seconds:
            whole_run = duration(self.min_run_seconds)
            rows["time"] = f"at least {self.min_step_seconds:.3g} s a step, so {whole_run} for the run"
        if self.min_cost is not None:
            rows["cost"] = f"at least {self.min_cost:,.2f} for the run, if the price is for all the devices together"
        lines = [f"{label:<17}{value}".rstrip() for label, value in rows.items()]
        lines += [f"Assumed {key} {value:,}; pass --set {key}=N for yours." for key, value in self.assumed.items()]
        if self.settings is not None:
            found = "The fastest that fits" if self.fits else "Nothing fits. The nearest"
            lines.append(f"{found}: {shlex.join(self.settings) or 'the config as it is'}")
        if self.advice:
            lines.append("\n  ".join(["These would help:", *self.advice]))
        return "\n".join(lines)


def make_report(
    config: Config,
    plan: MeshPlan,
    accelerator: Accelerator,
    assumed: dict[str, int],
    price: float | None = None,
    settings: list[str] | None = None,
    longest_caption: int | None = None,
) -> Report:
    device, needed = accelerator.generation, memory.memory(config, plan)
    useful = model_flops(config, longest_caption) / plan.devices
    found, seconds = measure(config, plan, accelerator, longest_caption), None
    muon_flops, sending = sizes.muon_cost(config, plan).flops, costs.communication_seconds(config, plan, device)
    if found.bytes_moved:
        moved = costs.optimizer_bytes(config, plan) if "bytes_moved" in found.estimates else found.bytes_moved
        peak = peak_flops(device.kind, bfloat16=config.bf_16)
        seconds = max((found.flops or useful + muon_flops) / peak, moved / device.memory_gb_per_second / 1e9, sending)
    run_seconds = seconds and seconds * config.train_steps
    return Report(
        accelerator=accelerator.name,
        devices=plan.devices,
        mesh_shape=plan.shape,
        layout=plan.layout,
        microbatches=plan.microbatches(config),
        parameters=sizes.parameters(config),
        parameters_by_split=sizes.parameters_by_split(config, plan),
        parameters_per_device=sizes.parameters(config, plan),
        fits=found.fits,
        memory_bytes=found.memory_bytes,
        min_memory_bytes=needed.least,
        state_bytes=needed.state,
        capacity_bytes=device.memory_bytes,
        model_flops=useful,
        optimizer_flops=muon_flops,
        compiled_flops=found.flops,
        bytes_moved=found.bytes_moved,
        bytes_sent=costs.bytes_sent(config, plan),
        communication_seconds=sending,
        min_step_seconds=seconds,
        min_run_seconds=run_seconds,
        min_cost=price * run_seconds / 3600 if run_seconds and price is not None else None,
        compiler=found.compiler,
        estimates=found.estimates,
        assumed=assumed,
        settings=settings,
        advice=[] if found.fits else memory.advice(config, plan, device.memory_bytes),
    )
