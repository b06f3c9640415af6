"""What earlier releases stored. Never make these fixtures again: add a folder for each new format instead."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapes
from shapes import run

import mesh_dalle

pytestmark = pytest.mark.as_shipped

FIXTURES = Path(__file__).parent / "fixtures"
WHOLE = {"format-1": 200, "format-3": 1500}  # the folders that have a dataset and both runs, with their steps


@pytest.fixture(params=WHOLE)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "stored") / request.param)
    return json.loads(Path("expected.json").read_text())


def test_a_stored_dataset_verifies(expected):
    report = json.loads(run("inspect", "dataset", "--json").out)
    assert {key: report[key] for key in expected["inspect"]} == expected["inspect"]


@pytest.mark.parametrize(
    ("expected", "folder"),
    [
        *itertools.product(WHOLE, ["dalle", "export"]),
        ("format-1", "../format-1-portable"),
        ("format-1", "../format-2/export"),
    ],
    indirect=["expected"],
)
def test_stored_models_give_the_results_that_they_always_did(expected, folder, engine):
    model = mesh_dalle.load(folder, engine=engine)
    pictures = model.generate(["red square", "a blue circle"], seed=7, guidance=2, plausibility=0)
    np.testing.assert_allclose(pictures, np.load("pictures.npy"), atol=1)
    assert mesh_dalle.load("vae", engine=engine).encode(np.load("pictures.npy")).tolist() == expected["tokens"]


@pytest.mark.parametrize("kind", ["vae", "dalle"])
def test_a_stored_run_resumes_on_its_stored_dataset_and_tokens(expected, kind, engine):
    step = WHOLE[Path.cwd().name]
    said = run(
        f"train-{kind}", "--model", f"{kind}/config.json", f"--set=train_steps={step + 4}", "--engine", engine
    ).err
    assert f"from step {step}" in said and "Encoding" not in said and "training data is not" not in said
    assert shapes.logged(Path(kind), "loss")[-1] == pytest.approx(expected["next_loss"][kind], rel=1e-3)
