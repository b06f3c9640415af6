"""What a config would cost on an accelerator, and what to change if it does not fit."""

from collections import Counter
from dataclasses import dataclass

from mesh_dalle.accelerators import GIB, Accelerator
from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.config.schema import Config, DalleConfig
from mesh_dalle.console import duration, say
from mesh_dalle.flops import model_flops
from mesh_dalle.planning import compiler
from mesh_dalle.planning.hlo import OfflineStep


@dataclass(frozen=True)
class Report:
    """Memory, FLOPs and bytes are for one device and one step. None: unknown, because it does not fit."""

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
    state_bytes: int  # weights and optimizer state, which are part of `memory_bytes`
    capacity_bytes: int
    model_flops: float
    compiled_flops: float | None
    bytes_moved: float | None
    min_step_seconds: float | None
    min_run_seconds: float | None
    assumed: dict[str, int]
    advice: list[str]

    def text(self) -> str:
        splits = ", ".join(f"{count:,} {how}" for how, count in self.parameters_by_split.items())
        memory = f"{self.memory_bytes / GIB:,.1f} of {self.capacity_bytes / GIB:.0f} GiB"
        rows = {
            "accelerator": f"{self.accelerator}, {self.devices:,} devices",
            "mesh": f"{self.mesh_shape}, with layout {self.layout}",
            "microbatches": f"{self.microbatches:,}",
            "parameters": f"{self.parameters:,}: {splits}",
            "For each device and step:": "",
            "parameters held": f"{self.parameters_per_device:,}; {self.state_bytes / GIB:,.2f} GiB with the optimizer",
            "memory": f"{memory}: it fits" if self.fits else f"at least {memory}: it does NOT fit",
            "useful FLOPs": f"{self.model_flops / 1e12:,.3g} TFLOP",
        }
        if self.compiled_flops and self.bytes_moved and self.min_step_seconds and self.min_run_seconds:
            ratio, whole_run = self.compiled_flops / self.model_flops, duration(self.min_run_seconds)
            rows |= {
                "compiled FLOPs": f"{self.compiled_flops / 1e12:,.3g} TFLOP, {ratio:.2f} times as many",
                "bytes moved": f"{self.bytes_moved / 1e9:,.1f} GB",
                "time": f"at least {self.min_step_seconds:.3g} s a step, so {whole_run} for the run",
            }
        lines = [f"{label:<17}{value}".rstrip() for label, value in rows.items()]
        lines += [f"Assumed {key} {value:,}; pass --set {key}=N for yours." for key, value in self.assumed.items()]
        return "\n".join([*lines, *["These would help:"] * bool(self.advice), *(f"  {tip}" for tip in self.advice)])


def _advice(config: Config, plan: MeshPlan, state_share: float) -> list[str]:
    examples = config.train_batch_size // plan.ways("batch_dim") // plan.microbatches(config)
    fewer = max(1, examples // 4) * config.sequence_length
    and_usage = " --set usage_weight=0" * bool(config.flat().get("usage_weight"))
    for_activations = {
        "--set bf_16=true halves the activations": not config.bf_16,
        "--set recompute_grad=true keeps only the input of each block": not config.recompute_grad,
        f"--set tokens_per_mb_per_replica={fewer}{and_usage} takes fewer examples at a time": examples > 1,
    }
    ways = 2 * plan.ways("heads")
    splits = isinstance(config, DalleConfig) and config.n_heads % ways == 0 and plan.devices % ways == 0
    for_state = {
        f"--set mesh_shape=data:{plan.devices // ways},model:{ways} --set layout=null splits the weights": splits,
        "--set optimizer=adafactor drops Adam's two copies of the weights": config.optimizer == "adam",
        "--set ema_decay=0 drops one copy of the weights": config.ema_decay > 0,
    }
    tips = (
        for_state
        if state_share > 1
        else for_state | for_activations
        if state_share > 0.5
        else for_activations | for_state
    )
    return [*(tip for tip, applies in tips.items() if applies), "a larger accelerator, or a smaller model"]


def make_report(config: Config, plan: MeshPlan, accelerator: Accelerator, assumed: dict[str, int]) -> Report:
    generation, microbatches = accelerator.generation, plan.microbatches(config)
    compiler.interpreter()  # so that a failed install is known before the long work
    say("Lowering the training step.")
    step = OfflineStep(config, plan)
    weights, by_split = [part for part in step.slices if part.variable.trainable], Counter[str]()
    for part in weights:
        axes = sorted(plan.rules[dim.name] for dim in part.variable.shape if plan.ways(dim.name) > 1)
        by_split[f"split over {' and '.join(axes)}" if axes else "whole on every device"] += part.variable.size
    state_bytes = sum(part.before.shape.num_elements() * part.before.dtype.size for part in step.slices)

    account = compiler.Account(False, state_bytes)
    if state_bytes < generation.memory_bytes:
        say(f"Compiling it for a {accelerator.name}. A large model takes minutes.")
        account = compiler.compile_for(accelerator, step.program())
    if account.refusal:
        say(f"The compiler says: {account.refusal}")
    flops, moved, seconds = account.flops, account.bytes_moved, None
    if flops and moved:
        if microbatches > 1:
            once = compiler.compile_for(accelerator, step.program_after_microbatches())
            flops += (microbatches - 1) * (flops - (once.flops or 0))
            moved += (microbatches - 1) * (moved - (once.bytes_moved or 0))
        seconds = max(flops / generation.flops_per_second, moved / generation.bytes_per_second)
    fits = account.fits and account.memory_bytes <= generation.memory_bytes
    return Report(
        accelerator=accelerator.name,
        devices=plan.devices,
        mesh_shape=plan.shape,
        layout=plan.layout,
        microbatches=microbatches,
        parameters=by_split.total(),
        parameters_by_split=dict(by_split),
        parameters_per_device=sum(part.before.shape.num_elements() for part in weights),
        fits=fits,
        memory_bytes=max(account.memory_bytes, state_bytes),
        state_bytes=state_bytes,
        capacity_bytes=generation.memory_bytes,
        model_flops=model_flops(config) / plan.devices,
        compiled_flops=flops,
        bytes_moved=moved,
        min_step_seconds=seconds,
        min_run_seconds=seconds and seconds * config.train_steps,
        assumed=assumed,
        advice=[] if fits else _advice(config, plan, state_bytes / generation.memory_bytes),
    )
