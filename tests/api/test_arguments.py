"""What the API takes, what it refuses, and that docs/python.md lists it."""

import inspect
import io
import json
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import shapes
from PIL import Image

import mesh_dalle
from mesh_dalle.api.datasets import OPTIONS
from mesh_dalle.config.sampling import Sampling

ROOT = Path(__file__).parents[2]
PIXELS = np.zeros([1, shapes.SIZE, shapes.SIZE, 3], np.uint8)


@pytest.fixture(scope="module")
def model(project):
    return mesh_dalle.load(project.dalle)


def test_paths_and_open_images_of_any_size_give_what_the_command_line_does(project, model, tmp_path):
    photo = Image.open(project.source.with_name("0.png")).resize((90, 60)).convert("RGBA")
    photo.paste((0, 0, 0, 0), (0, 0, 90, 20))
    photo.paste((20, 20, 230, 255), (0, 0, 35, 60))
    exif = Image.Exif()
    exif[0x0112] = 6  # on its side
    photo.save(path := tmp_path / "photo.png", exif=exif)
    tokens = model.encode([path, str(path), Image.open(path), photo])
    np.testing.assert_array_equal(tokens[:3], model.encode(path).repeat(3, 0))
    assert (tokens[3] != tokens[0]).any()
    shapes.run("sample", project.dalle, "--prompt", "green circle", "--prime", path, "--out", tmp_path / "out")
    for prime in (path, Image.open(path)):
        np.testing.assert_array_equal(model.generate("green circle", prime=prime), shapes.pictures(tmp_path / "out"))


def truncated():
    Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "PNG")
    return Image.open(io.BytesIO(file.getvalue()[:1000]))


MISTAKES = [
    ("prompts", "model.generate([None])"),
    ("prompts", "model.generate([])"),
    ("prompts", "model.generate()"),
    ("guidance", "model.generate('a', guidance='3')"),
    ("Did you mean guidance", "model.generate('a', guidence=3)"),
    ("n is", "model.generate('a', '2', best_of=4)"),
    ("seed", "model.generate('a', seed=None)"),
    ("best_of", "model.generate('a', best_of=[2, 3])"),
    ("prime", "model.generate('a', prime=3)"),
    ("prime: There is no image", "model.generate('a', prime='absent.png')"),
    ("prime_rows", "model.generate('a', prime=PIXELS[0], prime_rows='2')"),
    ("images", "model.encode([None])"),
    ("images", "model.encode([PIXELS[0], PIXELS[0, :3]])"),
    ("images: truncated", "model.encode(truncated())"),
    ("tokens", "model.decode('tokens')"),
    ("split", "model.evaluate('test')"),
    ("batches", "model.evaluate(batches='1')"),
    ("samples", "model.evaluate(samples='9')"),
    ("guidance", "model.evaluate(guidance=[[1]])"),
    ("lr cannot be set", "model.evaluate(lr=1)"),
    ("out", "model.export(None)"),
    ("portable", "model.export('out', portable='yes')"),
    ("--portable is the argument portable", "model.export('out', prompts='a')"),
    ("path", "load(None)"),
    ("engine", "load(project.vae, engine=['xla'])"),
    ("gpu_ids", "load(project.vae, gpu_ids=1.5)"),
    ("the argument predict_batch_size", "load(project.vae, predict_batch_size='4')"),
    ("config", "train(3)"),
    ("on_log", "train('vae_demo', on_log=True)"),
    ("new", "train('vae_demo', new='no')"),
    ("tpu", "train('vae_demo', tpu=True)"),
    ("the argument trian_steps", "train('vae_demo', trian_steps=3)"),
    ("lr", "train('vae_demo', lr=object())"),
    ("sources", "build_dataset([None], 'out', 16)"),
    ("image_size", "build_dataset(project.source, 'out', '16 by 8')"),
    ("--image-size is the argument image_size", "build_dataset(project.source, 'out')"),
    ("fit", "build_dataset(project.source, 'out', 16, fit='stretch')"),
    ("Did you mean shard_size", "build_dataset(project.source, 'out', 16, shardsize=1)"),
]


@pytest.mark.parametrize(("named", "call"), MISTAKES, ids=[call for _, call in MISTAKES])
def test_a_bad_argument_is_a_user_error_that_names_it(project, model, tmp_path, monkeypatch, named, call):
    monkeypatch.chdir(tmp_path)
    functions = {name: getattr(mesh_dalle, name) for name in mesh_dalle.__all__}
    with pytest.raises(mesh_dalle.UserError, match=named):
        eval(call, globals() | functions | {"model": model, "project": project})
    assert not list(tmp_path.iterdir())


def test_an_error_blames_the_flag_or_the_file_that_holds_it(tmp_path):
    keys = json.loads((ROOT / "configs/vae_demo.json").read_text())
    (file := tmp_path / "mine.json").write_text(json.dumps(keys | {"num_tokens": "many"}))
    message = shapes.refusal("train-vae", "--model", file, "--set", "lr=fast")
    assert "in --set lr:\n  lr:" in message and f"in {file}:\n  num_tokens:" in message


def test_the_docs_list_every_public_name_and_argument(model):
    page = (ROOT / "docs/python.md").read_text()
    listed = dict(re.findall(r"^### `(?:Model\.)?(\w+)(\(.*\))`$", page, re.MULTILINE))
    functions = {name: getattr(mesh_dalle, name) for name in ("train_on", "build_dataset", "train", "load")}
    functions |= {
        name: getattr(model, name) for name in ("generate", "encode", "decode", "evaluate", "export", "serve", "close")
    }

    def written(function):
        signature = inspect.signature(function)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        return str(signature.replace(parameters=bare, return_annotation=signature.empty))

    assert listed == {name: written(function) for name, function in functions.items()}

    def names_after(words):
        return set(re.findall(r"`(\w+)`", page.split(words)[1].split(".")[0]))

    assert names_after("The options are") == OPTIONS.keys() - {"image_size"}
    assert names_after("`sampling` takes") == {field.name for field in fields(Sampling)} - {"n"}
    assert names_after("A `Dataset` has") == {field.name for field in fields(mesh_dalle.Dataset)}
    assert names_after("A `Model` has") == {name for name in vars(model) if not name.startswith("_")}
    assert names_after("The package exports") == set(mesh_dalle.__all__)
    assert mesh_dalle.EMOJI_CAPTIONS.is_file()
    assert issubclass(mesh_dalle.UserError, mesh_dalle.Failure) and issubclass(
        mesh_dalle.Interrupted, mesh_dalle.Failure
    )
