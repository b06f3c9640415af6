"""`make bench` calls the package's insides, and would otherwise break unnoticed when those change."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("training_step", ["long", "float32"]),
        ("muon_step", ["long"]),
        ("step_with_short_captions", []),
        ("vae_step", []),
        ("sampling", []),
    ],
)
def test_each_timed_workload_runs_at_a_small_size(monkeypatch, name, arguments):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    ours = importlib.import_module("benchmarks.ours")
    shape = {"layers": 1, "text": 8, "grid": 2, "codes": 16, "batch": 2}
    small = {"WIDTH": 32, "TEXT_VOCABULARY": 300, "SHORT_CAPTION": 4, "SAMPLING": shape}
    small["TRAINING"] = dict.fromkeys(ours.workloads.TRAINING, shape)
    small["VAE"] = ours.workloads.VAE | {"size": 8, "layers": 1, "channels": 8, "codes": 16, "batch": 2}
    for key, value in small.items():
        monkeypatch.setattr(ours.workloads, key, value)
    assert "seconds" in getattr(ours, name)(*arguments)
