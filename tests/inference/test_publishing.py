"""An export is what people publish: it holds nothing of its maker's, and nothing is written into it."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import shapes
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from shapes import refusal, run

import mesh_dalle
from mesh_dalle.datasets import hiding
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.datasets.words import Words

NAME = "zebulon"
CAPTION = f"red {NAME}"


@pytest.fixture(scope="module")
def private(project, tmp_path_factory):
    """A run on padded pictures, one of which has a name in both of its captions."""
    home = tmp_path_factory.mktemp("home")
    source = shapes.write_source(home / "source", copies=2)
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    rows[0]["caption"] = [CAPTION, f"{NAME.title()}'s square"]
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = shapes.build_dataset(source, home / "data", "--eval-fraction", 0, "--fit", "pad", "--background", "blue")
    keys = {"dataset": {"train_path": data}, "sample_prompts": [CAPTION], "description": f"In {home}"}
    run(*project.command("dalle", home / "run", token_cache=home / "tokens", **keys))
    run("export", home / "run", "--out", home / "export")
    return home


def assert_holds_none(folder, *secrets):
    for name, content in shapes.files(folder).items():
        assert not [secret for secret in secrets if str(secret).encode() in content], name


@pytest.mark.parametrize("portable", [False, True] if sys.version_info >= (3, 12) else [False])
def test_an_export_holds_no_path_and_no_word_of_a_single_image(project, private, tmp_path, portable):
    mesh_dalle.load(private / "run").export(tmp_path / "out", portable=portable)
    paths = private, project.dataset.parent, tmp_path, Path(mesh_dalle.__file__).parent, Path(__file__).parent
    assert_holds_none(tmp_path / "out", *paths, sys.prefix, "site-packages", NAME[:4], NAME[-4:])
    assert "square" in (tmp_path / "out" / "words.txt").read_text().split()
    if portable:
        from mesh_dalle.engines.xla import standalone

        ids, _ = standalone.token_ids(tmp_path / "out", CAPTION)
        assert ids[:2] == Tokenizer.load(str(private / "run")).encode(CAPTION)


@pytest.mark.parametrize("lacking", [["word_counts.json"], ["word_counts.json", "words.txt"]])
@pytest.mark.parametrize("has_data", [True, False])
def test_a_run_of_an_earlier_release_is_exported_without_the_word_too(private, tmp_path, lacking, has_data):
    old = shutil.copytree(private / "run", tmp_path / "run", ignore=lambda *_: lacking)
    if not has_data:
        (old / "config.json").write_text((old / "config.json").read_text().replace("/data", "/gone"))
    run("export", old, "--out", tmp_path / "out")
    assert_holds_none(tmp_path / "out", NAME[:4], NAME[-4:])
    for caption in (CAPTION, "a blue circle", f"{NAME}'s square"):
        assert Tokenizer.load(str(tmp_path / "out")).encode(caption) == Tokenizer.load(str(old)).encode(caption)


def test_a_word_is_never_first_only_if_no_captions_may_begin_with_it():
    old = Words({"fox"})
    new = Words(set(), Counter(a=2, red=2, fox=2, cub=2, zed=1), never_first={"red", "fox", "cub", "zed"})
    assert (both := old | new | Words(set(), Counter(red=1))).never_first == {"cub", "zed"}
    assert both.for_export().never_first == {"cub"}


def test_an_export_still_draws_a_hidden_word_and_warns_only_of_unseen_ones(private, capsys):
    expected = mesh_dalle.load(private / "run").generate(CAPTION)
    model, _ = mesh_dalle.load(private / "export"), capsys.readouterr()
    np.testing.assert_array_equal(model.generate(CAPTION), expected)
    assert not capsys.readouterr().err
    model.generate(f"{NAME} zed")
    assert "cannot draw: zed." in capsys.readouterr().err


def test_an_export_is_fine_tuned_with_its_hidden_words_and_hides_them_again(project, private, tmp_path):
    source = shapes.write_source(tmp_path / "source", copies=1)
    rows = map(json.loads, source.read_text().splitlines())
    captions = [f"{NAME} quixote", *["green wombat"] * 5]
    source.write_text("\n".join(json.dumps(row | {"caption": x}) for row, x in zip(rows, captions, strict=True)))
    base = private / "export"
    data = shapes.build_dataset(source, tmp_path / "data", "--eval-fraction", 0, "--tokenizer", base, "--add-words")
    own = Tokenizer.load(str(data))
    assert own.decode(own.encode(captions[0])) == captions[0] and len(own.encode(captions[0])) == 2
    run(*project.command("dalle", tmp_path / "run", init_from=base, dataset={"train_path": data}, train_steps=1))
    run("export", tmp_path / "run", "--out", tmp_path / "out")
    assert_holds_none(tmp_path / "out", NAME[:4], NAME[-4:], "quix", "xote")
    for caption in (*captions, "a blue circle"):
        assert Tokenizer.load(str(tmp_path / "out")).encode(caption) == own.encode(caption)


@given(st.lists(st.text("abcé猫 -'", max_size=12), min_size=1, max_size=12), st.sampled_from([270, 1000]))
def test_hiding_changes_the_ids_of_no_caption(captions, size):
    tokenizer, words = Tokenizer.train(captions, size), Words(set())
    for caption in captions:
        words.piece_counts.update(set(tokenizer.pieces(tokenizer.decode(tokenizer.encode(caption)))))
    public = hiding.without_rare_words(tokenizer, words.possible_pieces(tokenizer))
    assert list(map(public.encode, captions)) == list(map(tokenizer.encode, captions))
    assert (public.vocab_size, public.fingerprint) == (tokenizer.vocab_size, tokenizer.fingerprint)


@pytest.mark.parametrize("special", [[], ["<pad>"]])
def test_a_name_is_not_spelt_for_the_sake_of_its_own_inflections(special):
    caption = "kowalski with kowalskis and kowalskiego"
    backend = tokenizers.Tokenizer.from_str(Tokenizer.train([caption], 1000).definition)
    backend.add_special_tokens(special)
    own = Tokenizer(backend.to_str())
    public = hiding.without_rare_words(own, dict.fromkeys(own.pieces(caption), 1))
    assert "kowalski" not in public.definition and public.encode(caption) == own.encode(caption)


def test_a_relative_folder_is_not_published_as_a_hub_name(project, fake_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(project.dataset, "client/words")
    run(*project.command("dalle", tmp_path / "run", tokenizer="client/words"))
    monkeypatch.chdir(tmp_path / "client")
    run("export", tmp_path / "run", "--out", tmp_path / "out")
    assert_holds_none(tmp_path / "out", "client/")


def test_no_command_writes_into_an_export(project, private, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export, data = private / "export", ["--set", f"dataset.eval_path={private / 'data'}"]
    before = shapes.files(export)
    assert "dataset.eval_path" in refusal("evaluate", export)
    run("evaluate", export, *data)
    assert (tmp_path / "evaluation-train-4.png").exists()
    (link := tmp_path / "link").symlink_to(export)
    for command in (
        ["evaluate", export, *data, "--sheet", link / "sheet.png"],
        ["evaluate", export, *data, "--set", f"token_cache={export}"],
        ["sample", export, "--prompt", "red", "--out", export / "samples"],
        ["sample", f"{export}/model.ckpt-4/", "--prompt", "red", "--out", export / "samples"],
        ["evaluate", export / "vae", *data, "--sheet", export / "sheet.png"],
        ["encode", *project.command("dalle", tmp_path / "own", vae_model=export / "vae", token_cache=export / "x")[1:]],
        ["export", export, "--out", export / "again"],
        ["build-dataset", project.source, "--image-size", 16, "--tokenizer", export, "--out", export / "data"],
        project.command("vae", tmp_path / "run", init_from=export / "vae", model_path=export / "vae" / "run"),
    ):
        assert "is in the export" in refusal(*command)
    assert shapes.files(export) == before


@pytest.mark.parametrize("folder", ["run", "export"])
def test_a_picture_is_prepared_as_the_datasets_were(private, tmp_path, folder):
    Image.new("RGB", (32, 16), "red").save(wide := tmp_path / "wide.png")
    padded = np.full([1, 16, 16, 3], [0, 0, 255], np.uint8)
    padded[:, 4:12] = [255, 0, 0]
    model = mesh_dalle.load(private / folder)
    np.testing.assert_array_equal(model.encode(wide), model.encode(padded))
    assert (model.encode(padded) != model.encode(np.broadcast_to(padded[:, 8:9], padded.shape))).any()
    np.testing.assert_array_equal(model.generate("red", prime=wide, prime_rows=4), model.decode(model.encode(padded)))
