"""`dataset.mix`."""

import json
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np
import pytest
import shapes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mesh_dalle.config.loading import load_config
from mesh_dalle.datasets import input_fns, order
from mesh_dalle.datasets.splits import find_splits
from mesh_dalle.engines import choice, host
from mesh_dalle.runtime.processes import ALONE
from mesh_dalle.training.inputs import find_inputs


@pytest.fixture(scope="module")
def greys(tmp_path_factory):
    """Of another size than the shapes, and with another tokenizer."""
    folder = tmp_path_factory.mktemp("greys")
    for level in range(7):
        Image.new("RGB", (24, 24), (10 * level,) * 3).save(folder / f"{level}.png")
        (folder / f"{level}.txt").write_text("blue red")
    shapes.run(
        "build-dataset", folder, "--out", folder / "out", "--image-size", 24, "--eval-fraction", 0, "--workers", 1
    )
    return folder / "out"


def mixing(project, greys, weight=0.25):
    return {"train_path": str(project.dataset), "mix": {str(greys): weight}}


def read(config, data, first_step, count, rows=None):
    with closing(host.read(partial(input_fns.training_batches, config, data, first_step, rows))) as batches:
        return list(islice(batches, count))


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=5), st.integers(0, 2**15))
def test_each_source_has_had_its_share_at_any_position(weights, position):
    taken = order.taken_before(weights, position)
    assert taken == np.bincount(np.resize(order.turns(weights), position), minlength=len(weights)).tolist()
    np.testing.assert_allclose(taken, np.multiply(weights, position / sum(weights)), atol=3 + position / 3000)


def test_a_mixture_keeps_to_its_weights_and_can_be_entered_at_any_step_and_row(project, greys, tmp_path):
    config = load_config(
        str(project.command("vae", tmp_path / "run", dataset=mixing(project, greys) | {"image_size": 16})[-1])
    )
    data = find_splits(config.dataset)
    images = np.stack([batch["image"] for batch in read(config, data, 0, 35)])
    corners = images[..., 0, 0, 0].ravel()
    assert sorted(corners[corners < 255]) == sorted(8 * [10 * level for level in range(7)]), "8 epochs in 280 examples"
    np.testing.assert_array_equal([batch["image"] for batch in read(config, data, 17, 18)], images[17:])
    np.testing.assert_array_equal([batch["image"] for batch in read(config, data, 3, 4, [1, 6])], images[3:7, [1, 6]])


def test_a_mixed_datasets_captions_are_written_in_the_runs_own_tokens(project, greys, tmp_path):
    keys = {"dataset": mixing(project, greys, 1000), "token_cache": tmp_path / "tokens"}
    inputs = find_inputs(load_config(str(project.command("dalle", tmp_path / "run", **keys)[-1])), ALONE, None)
    (batch,) = read(inputs.config, inputs.for_steps(choice.open_engine("estimator"), 0), 0, 1)
    assert {inputs.tokenizer.decode(ids) for ids in batch["text"]} == {"blue red"}


def test_a_mixed_run_resumes_exactly_and_its_export_names_no_dataset(project, greys, tmp_path, fake_engine):
    for name, stops in {"whole": [6], "broken": [3, 6]}.items():
        for steps in stops:
            shapes.run(*project.command("vae", tmp_path / name, dataset=mixing(project, greys), train_steps=steps))
    whole, broken = (shapes.variables(tmp_path / name) for name in ("whole", "broken"))
    assert all(np.array_equal(whole[name], broken[name]) for name in whole)
    shapes.run("export", tmp_path / "whole", "--out", tmp_path / "export")
    assert "mix" not in json.loads((tmp_path / "export/config.json").read_text())["dataset"]
    assert "training data is not what" in shapes.run(*project.command("vae", tmp_path / "whole", train_steps=7)).err


def test_a_missing_or_repeated_dataset_is_named(project, greys, tmp_path):
    for mix, words in [({"/nowhere": 1}, "dataset.mix: nothing is at"), ({str(greys): 1, f"{greys}/": 1}, "twice")]:
        dataset = {"train_path": str(project.dataset), "mix": mix}
        assert words in shapes.refusal(*project.command("vae", tmp_path / "run", dataset=dataset))
