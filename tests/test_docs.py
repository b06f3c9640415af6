"""The manual says what the code does."""

import argparse
import importlib
import json
import re
import runpy
import shlex
from functools import partial
from pathlib import Path

import harness
import numpy as np
import pytest
import shapes
from PIL import Image

import mesh_dalle
from mesh_dalle.config.loading import parse_config
from mesh_dalle.config.memory import as_flags

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands_in(page):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mesh-dalle ")]


def test_the_reference_for_keys_and_flags_is_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    assert pages.keys() == {"configuration.md", "commands.md"}
    for name, text in pages.items():
        assert (ROOT / "docs" / name).read_text() == text, f"docs/{name} is stale. Run: make docs"


def test_every_command_in_the_docs_has_only_flags_that_exist():
    commands = [command for page in PAGES for command in commands_in(page)]
    assert len(commands) > 30
    for name, *words in commands:
        parser = argparse.ArgumentParser(name, allow_abbrev=False)
        importlib.import_module(f"mesh_dalle.cli.{name.replace('-', '_')}").add_arguments(parser)
        _, unknown = parser.parse_known_args(words)
        assert not unknown or "--beam" in words, [name, *words]


def test_the_example_configs_are_complete():
    examples = blocks("docs/training.md", "json")
    assert [parse_config(json.loads(text), "the docs").model_type for text in examples] == ["vae", "dalle"]


def test_every_test_that_the_docs_name_exists():
    named = {name for page in PAGES for name in re.findall(r"`(test_\w+)`", page.read_text())}
    defined = {
        name for file in (ROOT / "tests").rglob("*.py") for name in re.findall(r"def (test_\w+)", file.read_text())
    }
    assert named and named <= defined


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readmes_commands_and_python_run_at_small_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row in map(json.loads, shapes.write_source(tmp_path / "photos").read_text().splitlines()):
        (tmp_path / "photos" / row["image_path"]).with_suffix(".txt").write_text(row["caption"][0])
    (tmp_path / "photos" / "captions.jsonl").unlink()
    small = {"n_embd": 32, "n_layers": 1, "convblocks": [[1, 16, 1]], "train_steps": 2}
    monkeypatch.setattr(mesh_dalle, "train_on", partial(mesh_dalle.train_on, **small))
    train, sample = commands_in("README.md")
    shapes.run(*train, *as_flags(small))
    shapes.run(*sample)
    assert shapes.pictures(tmp_path / "samples").shape == (4, 16, 16, 3)
    (code,) = blocks("README.md", "python")
    exec(code, names := {})
    assert names["images"].shape == (4, 16, 16, 3) and Image.open("fox.png").size == (16, 16)


def test_the_primers_layer_trains_alike_on_one_device_and_on_a_mesh(monkeypatch):
    (code,) = blocks("docs/mesh-tensorflow.md", "python")
    exec(code, names := {})
    monkeypatch.setattr("mesh_dalle.models.transformer.Transformer.feed_forward", names["feed_forward"])
    alone, split = (harness.train(harness.dalle_config(n_layers=1, mesh_shape=x), 3) for x in (None, "data:2,model:2"))
    assert np.any(alone[1]["dalle/layer_0/feed_forward/gate/optimizer/m"])
    harness.assert_same_variables(split[1], alone[1], 1e-4)


@pytest.mark.slow
def test_the_demo_runs_from_start_to_sheet(tmp_path):
    shapes.run(
        "demo",
        "--out",
        tmp_path / "a demo",
        "--set",
        "train_steps=2",
        "--set",
        "eval_steps=0",
        "--set",
        "predict_steps=0",
    )
    assert {"dataset", "vae", "dalle"} <= {path.name for path in (tmp_path / "a demo").iterdir()}
    assert min(Image.open(tmp_path / "a demo" / "samples.png").size) > 400
