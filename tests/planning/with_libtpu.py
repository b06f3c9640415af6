"""Needs libtpu, so only `make test-libtpu` collects it."""

import json
import subprocess
import sys

import pytest


def plan_of(model, accelerator, *settings):
    words = [sys.executable, "-m", "mesh_dalle", "plan", "--model", model, "--accelerator", accelerator, "--json"]
    report = json.loads(subprocess.check_output([*words, *(f"--set={setting}" for setting in settings)]))
    assert report["compiler"] == "TPU"
    return report


@pytest.mark.parametrize("accelerator", ["v2-8", "v3-8", "v4-8", "v5e-1", "v5p-8", "v6e-4", "tpu7x-8"])
@pytest.mark.parametrize("model", ["vae_demo", "dalle_demo"])
def test_the_step_compiles_for_each_generation(model, accelerator):
    report = plan_of(model, accelerator)
    assert report["fits"] and report["min_memory_bytes"] < report["memory_bytes"] and not report["estimates"]


def test_dalle_coco_is_within_its_budget():
    report = plan_of("dalle_coco", "v3-32")
    assert report["fits"] and report["compiled_flops"] <= 6.3e12 and report["bytes_moved"] <= 40e9


def test_the_compilers_refusal_is_reported():
    report = plan_of("dalle_coco", "v3-32", "train_batch_size=1536")
    assert not report["fits"] and report["advice"]
