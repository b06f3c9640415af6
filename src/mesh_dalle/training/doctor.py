"""Tries the devices on two small models: it trains, saves, resumes and draws, and compares each with the CPU."""

import secrets
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mesh_dalle import storage
from mesh_dalle.config.accelerators import peak_flops
from mesh_dalle.config.loading import parse_config, replace
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.config.schema import NO_PATH, Config, DalleConfig
from mesh_dalle.datasets import input_fns
from mesh_dalle.datasets.prompts import features_of_ids
from mesh_dalle.engines import choice
from mesh_dalle.engines.interface import Arrays, Engine, TrainingState
from mesh_dalle.errors import Failure
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runtime.console import heartbeat, say
from mesh_dalle.steps.graphs import Task
from mesh_dalle.steps.metrics import Sums
from mesh_dalle.training.timing import time_step

TOLERANCE = 0.03  # several times what bfloat16 costs, and a fraction of what these steps learn
_SAVED, _LAST = 3, 6
_VAE = {"model_type": "vae", "num_tokens": 256, "convblocks": [[1, 32, 1]], "stack_factor": 4, "optimizer": "muon"}
_VAE |= {"temp": 1.0}
_DALLE = {"model_type": "dalle", "vae_model": NO_PATH, "text_vocab_size": 512, "image_vocab_size": 256}
_DALLE |= {"text_seq_len": 256}
_CHECKED = {"n_embd": 128, "n_heads": 2, "n_layers": 2, "attention": ["dense", "row"], "image_grid": 16}
_TIMED = {"n_embd": 1024, "n_heads": 8, "n_layers": 4, "image_grid": 32, "image_vocab_size": 2048}


class Finding(NamedTuple):
    subject: str
    text: str
    is_sound: bool = True


@dataclass
class _Steps:
    """A training loop that keeps each loss, and may save at its end."""

    step: int
    last_step: int
    folder: str | None = None
    losses: list[float] = field(default_factory=list)

    def begin(self) -> None:
        pass

    def record(self, step: int, sums: Sums) -> None:
        heartbeat()
        self.step = step
        self.losses.append(sums["loss"].item() / sums["examples"].item())

    def needs_pause(self, step: int) -> bool:
        return step >= self.last_step

    def pause(self, state: TrainingState) -> bool:
        if self.folder:
            state.save(Checkpoint(self.folder, self.step))
        return False

    def on(self, engine: Engine, config: Config) -> list[float]:
        def batches(step: int) -> Any:
            """Of dark pictures or few tokens, which a sound step learns from at once."""
            return input_fns.random_batches(config).map(lambda batch: {name: x // 2 for name, x in batch.items()})

        with closing(engine.trainer(engine.job(config), batches)) as trainer:
            trainer.train(self)
        return self.losses


def _config(engine: Engine, folder: str, keys: dict[str, Any], examples_a_device: int) -> Config:
    devices = engine.device_count or engine.processes.count
    common = {"model_path": folder, "dataset": {"train_path": NO_PATH, "image_size": 32}, "bf_16": engine.has_bfloat16}
    common |= {"train_steps": _LAST, "iterations": 1, "warmup_steps": 0, "lr_decay": "none", "lr": 0.004}
    return parse_config(common | {"train_batch_size": devices * examples_a_device} | keys, "the check's config")


def _predicted(engine: Engine, config: Config, task: Task, features: Arrays) -> Arrays:
    with closing(engine.runner(engine.job(config), Checkpoint(config.model_path, _SAVED))) as runner:
        return runner.predict(task, features)


def _compared(subject: str, found: Any, expected: Any, what: str, scale: Any = None) -> Finding:
    error = np.max(np.abs(np.subtract(found, expected)) / np.abs(expected if scale is None else scale))
    return Finding(subject, f"{what}; {error:.2%} from the CPU's", bool(error <= TOLERANCE))


def _try(engine: Engine, name: str, config: Config) -> Iterator[Finding]:
    first_only, cpu = engine.processes.from_first, choice.open_engine("estimator")
    plain = replace(config, {"bf_16": False, "split_weights": False, "recompute_grad": False})
    say(f"Trying a small {name}.")
    first_only(lambda: storage.make_folder(config.model_path))
    expected = first_only(lambda: _Steps(0, _LAST).on(cpu, plain))
    stretches = {"trains": _Steps(0, _SAVED, config.model_path), "saves and resumes": _Steps(_SAVED, _LAST)}
    for work, steps in stretches.items():
        own, losses = expected[steps.step : steps.last_step], steps.on(engine, config)
        shown = ", ".join(f"{x:.4g}" for x in losses)
        yield _compared(f"The {name} {work}", losses, own, f"losses {shown}", expected[0])
    if isinstance(config, DalleConfig):
        features = features_of_ids(config, [[1, 2, 3]], Sampling(2))
        drawn = _predicted(engine, replace(config, {"split_weights": False}), "sample", features)
        same = features | {"given": drawn["tokens"]}
        scores = first_only(lambda: _predicted(cpu, plain, "sample", same)["score"].tolist())
        yield _compared(f"The {name} draws", drawn["score"], scores, "the likelihood of its samples")
    else:
        tokens = {"tokens": np.arange(128, dtype=np.int32).reshape(2, 8, 8)}
        pixels = first_only(lambda: _predicted(cpu, plain, "decode", tokens)["image"].tolist())
        yield _compared(
            f"The {name} draws", _predicted(engine, config, "decode", tokens)["image"], pixels, "pixels", 255
        )


def examine(engine: Engine, parent: str) -> Iterator[Finding]:
    """In a folder of its own inside `parent`, which every host can reach."""
    folder = storage.join(parent, engine.processes.from_first(lambda: f"doctor-{secrets.token_hex(4)}"))
    each = max(1, 4 // (engine.device_count or 1))
    models = {"VAE": _VAE, "transformer": _DALLE | _CHECKED | {"split_weights": True, "recompute_grad": True}}
    try:
        for name, keys in models.items():
            yield from _try(engine, name, _config(engine, storage.join(folder, name), keys, each))
    finally:
        with suppress(OSError):
            if engine.processes.is_first:
                storage.remove(folder)


def speed(engine: Engine, folder: str) -> Finding:
    """On an accelerator, of four of `dalle_coco`'s layers."""
    say("Timing a transformer's step.")
    config = _config(engine, folder, _DALLE | (_TIMED if engine.device_count else _CHECKED), 4)
    assert isinstance(config, DalleConfig)
    timing, peak = time_step(config, engine), peak_flops(engine.device_kind, bfloat16=config.bf_16)
    share = f"{timing.flops_per_second / peak / (engine.device_count or 1):.0%}" if peak else "unknown"
    size = f"{config.n_layers} layers of width {config.n_embd:,}, "
    size += f"{config.train_batch_size} x {config.sequence_length:,} tokens"
    rate = f"{timing.step_seconds(config):.3g} s a step, {timing.flops_per_second / 1e9:,.0f} GFLOP/s"
    return Finding("Speed", f"{size}, {'bfloat16' if config.bf_16 else 'float32'}: {rate}, utilisation {share}")


def line_of(finding: Finding) -> str:
    return f"{'ok' if finding.is_sound else 'WRONG':<6}{finding.subject}: {finding.text}"


def check(engine: Engine, parent: str) -> None:
    findings = list(examine(engine, parent))
    say("\n".join(map(line_of, findings)))
    insist(findings)


def insist(findings: list[Finding]) -> None:
    if wrong := [each.subject for each in findings if not each.is_sound]:
        raise Failure(
            f"These devices differ from the CPU by over {TOLERANCE:.0%}: {', '.join(wrong)}. Please report it."
        )
