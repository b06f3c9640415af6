"""`mesh-dalle train`. tests/training/test_pacing.py has its timekeeping."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import shapes
from PIL import Image

import mesh_dalle
from mesh_dalle.api.from_folder.data import Material
from mesh_dalle.datasets.examples import examples_of
from mesh_dalle.datasets.manifest import read_manifest
from mesh_dalle.datasets.splits import from_manifest
from mesh_dalle.engines import choice
from mesh_dalle.inference import captions, verdict
from mesh_dalle.runs.stored_model import StoredModel

TINY = ["--set", "n_embd=32", "--set", "n_layers=1", "--set", "convblocks=[[1,16,1]]", "--set", "train_steps=3"]


def pictures_in(folder, colours, size=(16, 16), captions=True):
    folder.mkdir()
    for name, colour in colours.items():
        Image.new("RGBA", size, colour).save(folder / f"{name}.png")
        if captions:
            (folder / f"{name}.txt").write_text(name)
    return folder


def training_split(folder):
    return from_manifest(str(folder), read_manifest(str(folder)), "train")


@pytest.mark.slow
def test_a_folder_becomes_a_model_that_every_command_takes(project, tmp_path):
    source = shutil.copytree(project.source.parent, tmp_path / "photos")
    command = ["train", source, "--out", out := source / "model", "--minutes", 5, "--workers", 1, *TINY]
    said = shapes.run(*command, "--set", "vae.lr=0.004").err
    assert "Pictures: colour, of 16x16 pixels" in said and "What would help most" in said and "warning" not in said
    vae, dalle = (json.loads((out / f"{kind}.json").read_text()) for kind in ("vae", "dalle"))
    assert (vae["lr"], dalle["n_embd"]) == (0.004, 32) and dalle["lr"] != 0.004
    assert all(min(Image.open(out / f"{name}.png").size) > 400 for name in ("samples", "reconstructions"))
    assert "eval               0 records" in shapes.run("inspect", out).out
    before = shapes.variables(out / "dalle")
    shapes.run(*command)  # whose own sheets and configs now lie among the sources
    assert all(np.array_equal(x, before[name]) for name, x in shapes.variables(out / "dalle").items())
    shapes.run("train-dalle", "--model", out / "dalle.json", "--set", "train_steps=4")
    assert f"{out}/vae has had its 3 steps" in shapes.run("train-vae", "--model", out).err
    shapes.run("export", out, "--out", tmp_path / "export")
    assert mesh_dalle.load(out).step == mesh_dalle.load(tmp_path / "export").step == 4
    assert "without --from" in shapes.refusal(*command[:6], "--from", project.dalle)


def test_a_folder_without_captions_stops_at_once_and_a_remedy_works(tmp_path):
    source = pictures_in(tmp_path / "photos", {"fox": "red"}, captions=False)
    refusal = shapes.refusal("train", source, "--out", tmp_path / "out", "--minutes", 5)
    assert f"mesh-dalle caption {source} --out {source}/captions.jsonl" in refusal and "--caption-template" in refusal
    assert not (tmp_path / "out").exists()
    assert Material([str(source)], {"caption_template": "{name}"}, str(tmp_path / "out")).preview.has_captions


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--minutes", 0], "--minutes is 0.0"),
        (["--minutes", "nan"], "finite"),
        (["--set", "n_layer=2"], "Did you mean n_layers?"),
        (["--set", "dalle.model_path=x"], "sets that itself"),
        (["--image-size", 0], "--image-size: give a side from 1"),
        (["--from", "x", "--set", "num_tokens=8"], "is for a VAE"),
    ],
)
def test_a_mistake_leaves_no_folder(project, tmp_path, words, expected):
    assert expected in shapes.refusal("train", project.source, "--out", tmp_path / "out", "--minutes", 5, *words)
    assert not (tmp_path / "out").exists()


def test_another_folder_is_left_alone(project):
    before = shapes.files(project.vae)
    assert "left alone" in shapes.refusal("train", project.source, "--out", project.vae, "--minutes", 5)
    assert shapes.files(project.vae) == before


def test_too_short_a_time_is_refused_with_the_time_that_is_needed(project, tmp_path):
    with pytest.raises(mesh_dalle.UserError, match=r"too few .* Give --minutes \d+ or more"):
        mesh_dalle.train_on(project.source, tmp_path / "out", minutes=0.01)
    assert not (tmp_path / "out/dataset").exists()


def test_the_build_keeps_cut_outs_whole_and_holds_out_only_a_useful_number(tmp_path):
    colours = {"a": (9, 0, 0, 0), "b": (0, 9, 0, 0), "c": "red"}
    material = Material([str(pictures_in(tmp_path / "icons", colours, (40, 20)))], {}, str(tmp_path / "out"))
    assert material.preview == (3, True, 20, True)
    assert material.options_for(32) == {"image_size": 32, "fit": "pad", "eval_fraction": 0}
    material.preview = material.preview._replace(pictures=1600, are_cut_outs=False)
    assert material.options_for(32) == {"image_size": 32, "fit": "crop"}


@pytest.mark.parametrize(
    ("listing", "granted", "pci", "expected"),
    [
        ("GPU 0: T4\nGPU 1: T4\n", None, "0x0042", ([0, 1], None)),
        ("GPU 0: T4\nGPU 1: T4\n", "1", "0x0042", ([0], None)),
        ("GPU 0: T4\n", "", "0x0042", ([], None)),  # that PCI device is a cloud machine's network card
        ("", None, "0x0063", ([], "local")),
    ],
)
def test_it_finds_the_devices_that_it_may_use(tmp_path, monkeypatch, listing, granted, pci, expected):
    (tmp_path / "0").mkdir()
    for name, text in {"vendor": "0x1ae0\n", "device": f"{pci}\n"}.items():
        (tmp_path / "0" / name).write_text(text)
    fakes = {"shutil": Mock(), "subprocess": Mock(run=lambda *_, **__: Mock(stdout=listing)), "find_spec": Mock()}
    for name, value in (fakes | {"_GRANTED_GPUS": granted, "_PCI_DEVICES": tmp_path}).items():
        monkeypatch.setattr(choice, name, value)
    assert choice.found_devices() == expected


def test_the_verdict_tells_copies_from_new_pictures_and_right_ones_from_wrong(tmp_path):
    source = pictures_in(tmp_path / "flat", {"a": (0, 0, 0), "b": (250, 0, 0), "c": (0, 250, 0), "d": (0, 0, 250)})
    split = training_split(shapes.build_dataset(source, tmp_path / "data", "--eval-fraction", 0))
    examples = list(examples_of(split))
    real = np.stack([example.pixels() for example in examples])

    def likeness(made):
        return verdict.Likeness.of(verdict.Drawings(split, examples, made))

    assert likeness(real) == (1, 0.25, 1)
    assert likeness(np.roll(real, 1, 0)) == (0, 0.25, 1)
    assert likeness(real.clip(90, 160)) == (1, 0.25, 0)


def test_an_export_writes_its_own_captions_again(project, tmp_path):
    shapes.run("export", project.dalle, "--out", tmp_path / "export")
    model, engine = StoredModel.open(str(tmp_path / "export")), choice.open_engine("estimator")
    written = captions.written_captions(model, engine.runner(engine.job_for_stored(model.config), model.checkpoint), 20)
    trained = {
        f"{a}{colour} {shape}" for a in ("", "a ") for colour in shapes.COLOURS for shape in ("square", "circle")
    }
    assert trained <= (texts := set(map(model.tokenizer.decode, written)))
    assert not any(text.startswith(("square", "circle")) for text in texts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["run", "export"])
def test_fine_tuning_learns_a_new_word_and_keeps_the_old_ones(project, tmp_path, capsys, kind):
    base, new = project.dalle, pictures_in(tmp_path / "new", {"fog": (250, 250, 0)})
    shutil.copy(project.source.parent / "40.png", new / "zorb.png")
    (new / "zorb.txt").write_text("zorb")
    if kind == "export":
        shapes.run("export", base, "--out", base := tmp_path / "export")
    model = mesh_dalle.train_on(new, tmp_path / "out", minutes=0.5, base=base, workers=1, train_steps=150, lr=0.005)
    assert "cannot draw 1 of 2 of the new pictures" in capsys.readouterr().err
    (old,) = json.loads((tmp_path / "out/dalle.json").read_text())["dataset"]["mix"]
    assert old == str(project.dataset if kind == "run" else tmp_path / "out/replay")
    centres = model.generate(["red square", "green circle", "zorb"], 4, guidance=2)[:, 8, 8]
    assert centres.argmax(1).tolist() == [0] * 4 + [1] * 4 + [2] * 4
    shapes.run("export", tmp_path / "out", "--out", tmp_path / "published")
    assert "zorb" not in (tmp_path / "published/tokenizer.json").read_text(), "one picture's word stays private"
