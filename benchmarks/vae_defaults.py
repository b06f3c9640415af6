"""Trains the demo's network with the default keys, and with changes to them: python -m benchmarks.vae_defaults"""

import json
import tempfile
from pathlib import Path

from benchmarks import commands, emoji

STEPS = 600
MUON = {"optimizer": "muon", "lr": 0.008}
CHANGES: list[dict] = [
    {},
    {"usage_weight": 0},
    {"usage_weight": 0.01},
    {"usage_weight": 0, "kl_weight": 0.01, "kl_anneal_steps": 100},
    {"usage_weight": 0, "reconstruction_loss": "logit_laplace", "kl_weight": 6.6, "kl_anneal_steps": 100},
    {"reconstruction_loss": "logit_laplace"},
    {"reconstruction_loss": "logit_laplace", "usage_weight": 0.002},
    {"train_gumbel_hard": True},
    {"train_gumbel_hard": True, "usage_weight": 0.002},
    {"train_gumbel_hard": True, "reconstruction_loss": "logit_laplace"},
    {"temp": 0.5},
    {"ema_decay": 0.99},
    {"optimizer": "muon"},
    MUON,
    MUON | {"lr": 0.016, "lr_decay": "cooldown"},
    MUON | {"num_tokens": 2048},
    MUON | {"reconstruction_loss": "l1"},
    MUON | {"usage_weight": 0.0005, "temp": 0.25},
    {"quantizer": "fsq", "num_tokens": 4096},
    {"quantizer": "fsq", "num_tokens": 4096, "optimizer": "muon"},
    {"quantizer": "fsq", "num_tokens": 262144, "optimizer": "muon"},
]


def main(scratch: Path) -> None:
    common = {"dataset.train_path": commands.build_emoji(scratch / "emoji"), "train_steps": STEPS, "predict_steps": 0}
    commands.print_header("Change", "PSNR, dB", "Codes used")
    for number, change in enumerate(CHANGES):
        folder = scratch / str(number)
        commands.run(
            "train-vae", "--model", "vae_demo", settings=emoji.PLAIN_VAE | common | change | {"model_path": folder}
        )
        found = commands.logged(folder, "evaluations.jsonl")[-1]
        label = ", ".join(f"`{key}={json.dumps(value)}`".replace('"', "") for key, value in change.items())
        commands.print_row(label or "none", f"{found['psnr_db']:.1f}", found["codes_used"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
