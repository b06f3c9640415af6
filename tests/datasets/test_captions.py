"""No caption is dropped or garbled in silence, and what a message advises works."""

import json
from types import SimpleNamespace

import pytest
import tokenizers
from dataset_fixtures import build, built, numbered_png, sides, skipped, tar_bytes, write, write_images

from mesh_dalle.config.sampling import Sampling
from mesh_dalle.datasets import prompts
from mesh_dalle.datasets.tokenizer import Tokenizer

LENIENT = ("--max-skipped", 1)
CAT_AND_DOG = {0: ["cat"], 1: ["dog"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("meta_cap.json", {"a.png": {"caption": "cat", "tags": "x"}, "b.png": {"caption": "dog"}}),
        ("meta_lat.json", {"a": {"caption": "cat"}, "b": {"caption": "dog"}}),
        ("mine.json", {"a.png": "cat", "b.png": ["dog"]}),
        ("metadata.json", '{"file_name": "a.png", "text": "cat"}\n{"file_name": "b.png", "text": "dog"}\n'),
        ("labels.tsv", "A.PNG\tcat\nb.png\tdog\n"),
        ("all.txt", "a.png|cat\nb.png|dog\n"),
    ],
)
def test_a_list_of_any_name_is_found_deep_in_the_folder(root, out, name, content):
    write_images(root / "set" / "train", "a.png", "b.png")
    write(root / "set" / "train" / name, content if isinstance(content, str) else json.dumps(content))
    write(root / "settings.json", '{"lr": 1}')
    assert built(root, out) == CAT_AND_DOG


def test_karpathys_json(root, out):
    write_images(root / "val2014", "a.jpg", "b.jpg", "c.jpg")
    entries = [
        {"filepath": "val2014", "filename": f"{name}.jpg", "split": split, "sentences": [{"raw": name}, {"raw": "it"}]}
        for name, split in {"a": "restval", "b": "train", "c": "test"}.items()
    ]
    write(root / "dataset_coco.json", json.dumps({"images": entries, "dataset": "coco"}))
    assert built(root, out, "--keep-splits") == {0: ["a", "it"], 1: ["b", "it"]}
    assert sides(out) == [[0, 1], [2]]


@pytest.mark.parametrize("other", ["captions.csv", "a.txt", None])
def test_a_list_that_is_not_read_is_named(root, out, capsys, other):
    write_images(root, "a.png")
    unread = write(root / "notes" / "more.xlsx", "x")
    if other:
        write(root / other, "a.png,cat")
    assert build(root, out) == 0
    assert str(unread) in capsys.readouterr().err


def test_caption_files_that_a_list_overrules_are_named(root, out, capsys):
    write_images(root, "a.png", "more/b.png")
    write(root / "captions.csv", "image,caption\na.png,cat")
    write(root / "more/b.txt", "dog")
    assert built(root, out) == {0: ["cat"]}
    assert "more/b.png are not read" in capsys.readouterr().err


def test_caption_files_pair_whatever_their_case_form_or_kind(root, out):
    write_images(root, "IMG_0.PNG", "é.png", "c.png", "d.png", "D.png", "e.png")
    texts = {"img_0.txt": "zero", "E\u0301.caption": "one", "c.txt": "tags", "c.caption": "two", "d.txt": "three"}
    for name, text in (texts | {"D.txt": "four", "e.json": '{"caption": "five"}'}).items():
        write(root / name, text)
    assert built(root, out) == {0: ["zero"], 1: ["one"], 2: ["tags", "two"], 3: ["three"], 4: ["four"], 5: ["five"]}


def test_an_ambiguous_name_gets_its_candidates_and_renaming_settles_it(root, out, tmp_path, capsys):
    write_images(root, "cat.png", "CAT.png")
    listing = write(tmp_path / "list.csv", "image,caption\nSOURCE/Cat.png,cat")
    assert build(listing, out) == 2
    assert f"{root}/CAT.png or {root}/cat.png: rename all but one" in capsys.readouterr().err
    (root / "CAT.png").unlink()
    assert built(listing, out) == {0: ["cat"]}
    write(root / "Cat.txt", "one")
    write(root / "CAT.txt", "two")
    assert build(root, tmp_path / "paired") == 2
    assert "CAT.txt or Cat.txt" in capsys.readouterr().err


def test_a_caption_file_that_two_images_share_is_named(root, out, capsys):
    write_images(root, "a.jpg", "a.png")
    write(root / "a.txt", "cat")
    assert built(root, out) == {0: ["cat"], 1: ["cat"]}
    assert "a.txt (a.jpg and a.png)" in capsys.readouterr().err


def test_folder_names_become_captions_only_with_a_template(root, out, tmp_path, capsys):
    write_images(root, "train/sea_lion/a.png", r"train/{0}\1/b.png")
    assert built(root, tmp_path / "plain") == {0: [], 1: []}
    assert "--caption-template" in capsys.readouterr().err
    tar = write(tmp_path / "a.tar", tar_bytes({"set/owl/c.png": numbered_png(2)}))
    assert built([root, tar], out, "--caption-template", "a {}!") == {
        0: ["a sea lion!"],
        1: [r"a {0}\1!"],
        2: ["a owl!"],
    }


@pytest.mark.parametrize(
    ("cell", "captions"),
    [
        ("['one' \"it's two\"]", ["one", "it's two"]),
        ("\"['one'\n 'two']\"", ["one", "two"]),
        ("['one', 'two']", ["one", "two"]),
        ('"[""caf\\u00e9"", ""a\\/b""]"', ["café", "a/b"]),
        ("[sic] one", ["[sic] one"]),
        ("['one'] and two", ["['one'] and two"]),
    ],
)
def test_a_cell_that_holds_a_list_is_a_list(root, out, cell, captions):
    write_images(root, "a.png")
    assert built(write(root / "a.csv", f"image,caption\na.png,{cell}\n"), out) == {0: captions}


def test_a_stray_quote_before_the_image_column_swallows_no_row(root, out):
    write_images(root, "a.png", "b.png", "c.png")
    text = 'caption\timage\n"red\ta.png\ngreen, 12"\tb.png\n"two\nlines"\tc.png\n'
    assert built(write(root / "a.tsv", text), out) == {0: ['"red'], 1: ['green, 12"'], 2: ["two lines"]}


def test_flaws_in_a_table_are_reported(root, out, capsys):
    write_images(root, "a.png", "b.png")
    (root / "c.png").symlink_to("moved.png")
    (root / "more").symlink_to("/unmounted")
    write(root / "captions.csv", "image,caption,Caption\na.png,a\x07cat,feline\nb.png,#NAME?,\nc.png,owl,\n")
    assert built(root, out, *LENIENT) == {0: ["a cat", "feline"]}
    assert skipped(out, "reason") == [("spreadsheet error",), ("missing image",)]
    said = capsys.readouterr().err
    for part in ("several columns named 'Caption'", "control characters", "link to moved.png", "link to /unmounted"):
        assert part in said


def test_a_repeated_key_loses_no_caption(root, out):
    write_images(root, "a.png")
    assert built(write(root / "a.json", '{"a.png": "one", "a.png": "two"}'), out) == {0: ["one", "two"]}


@pytest.mark.parametrize(("encoding", "count"), [("cp1252", 3), ("utf-16", 2), ("utf-16-le", 1)])
def test_files_in_another_encoding_are_named_and_no_advice_garbles_the_rest(root, out, capsys, encoding, count):
    write_images(root, *(f"{number}.png" for number in range(6)))
    for number in range(6):
        text = "cafe" if encoding == "utf-16-le" and not number else "café"
        write(root / f"{number}.txt", text.encode(encoding if number < count else "utf-8"))
    assert build(root, out) == (0 if count == 1 else 2)
    said = capsys.readouterr().err
    named = [number for number in range(6) if f"{number}.txt is not UTF-8 text: save it as UTF-8" in said]
    assert named == list(range(count)) and "--encoding" not in said
    for number in named:
        write(root / f"{number}.txt", "café")
    assert built(root, out, "--overwrite") == {number: ["café"] for number in range(6)}


def test_a_list_of_paths_alone_is_built_as_advised(root, out, capsys):
    write_images(root, "images/a.png", "images/unlisted.png")
    listing = write(root / "train.txt", "images/a.png\n")
    assert build(listing, out) == 2
    assert "Pass --no-captions" in capsys.readouterr().err
    assert built(listing, out, "--no-captions") == {0: []}


def test_a_folder_without_images_gives_its_lists_own_advice(root, out, capsys):
    write(root / "urls.csv", "url,text\nhttp://localhost/a.jpg,cat\n")
    assert build(root, out) == 2
    assert "--url_col url --caption_col text" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tokenizr.json", "./nowhere", "source/mistyped", "/a/b/c"])
def test_a_mistyped_tokenizer_path_is_called_missing(root, out, capsys, monkeypatch, name):
    write_images(root, "a.png")
    monkeypatch.chdir(root.parent)
    assert build(root, out, "--tokenizer", name) == 2
    assert f"The tokenizer {name} is missing" in capsys.readouterr().err


def test_a_list_of_only_some_of_the_images_is_named_and_can_then_be_given(root, out, tmp_path, capsys):
    write_images(root, "a.png", "b.png")
    listing = write(root / "best.csv", "image,caption\na.png,cat")
    assert built(root, out) == {0: [], 1: []}
    assert f"{listing} would leave out 1 of its images" in capsys.readouterr().err
    assert built(listing, tmp_path / "listed") == {0: ["cat"]}


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("a red square_001.png", "a red square"),
        ("007_sea-lion (2).png", "sea lion"),
        ("cat12.png", "cat"),
        ("3 mp3 players.png", "3 mp3 players"),
        ("{folder}.png", "{folder}"),
    ],
)
def test_a_template_takes_a_files_name_as_words_without_its_numbering(root, out, file, words):
    write_images(root / "wild_life", file, "0001.png")
    found = built(root, out, "--caption-template", "{name}, in {folder} or {}", *LENIENT)
    assert found == {0: [f"{words}, in wild life or wild life"]} and skipped(out, "reason") == [("no caption",)]


@pytest.mark.parametrize(
    "options",
    [
        ("--caption-template", "a {}"),
        ("--image-column", "picture"),
        ("--image-root", "/"),
        ("--caption-column", "text"),
        ("--txt-captions", "whole", "--no-captions"),
        ("--vocab-size", 300, "--no-captions"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(root, out, capsys, options):
    write_images(root, "a.png")
    write(root / "a.txt", "cat")
    assert build(root, out, *options) == 2 and options[0] in capsys.readouterr().err


@pytest.mark.parametrize("name", ["captions.csv", "a.tags"])
def test_captions_that_a_wildcard_or_a_folder_leaves_unread_are_named(root, out, capsys, name):
    write_images(root, "a.png")
    unread = write(root / name, "image,caption\na.png,cat")
    assert build(root / "a.png" if name == "captions.csv" else root, out) == 0
    assert str(unread) in capsys.readouterr().err


def test_characters_that_a_tokenizer_loses_are_shown_and_a_caption_of_nothing_else_is_skipped(root, out, capsys):
    letters = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in ["<unk>", *"▁act"]], 0))
    letters.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    write_images(root, "a.png", "b.png", "c.png")
    listing = write(root / "a.csv", "image,caption\na.png,cat\nb.png,a 猫 cat\nc.png,红色 方块")
    letters.save(str(root / "letters.json"))
    assert built(listing, out, "--tokenizer", root / "letters.json", *LENIENT).keys() == {0, 1}
    assert skipped(out, "image", "reason") == [("c.png", "unknown characters")]
    assert "It loses 猫" in capsys.readouterr().err
    config = SimpleNamespace(text_seq_len=20, text_vocab_size=6, grid=SimpleNamespace(area=1))
    prompts.sampler_features(config, Tokenizer.load(str(out)), ["a 狗"], Sampling())
    assert "cannot read them: 狗" in capsys.readouterr().err
