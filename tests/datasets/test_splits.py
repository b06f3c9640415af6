"""An eval set of the user's own, and adding to a dataset."""

import pytest
from dataset_fixtures import (
    build,
    built,
    contents,
    embedded_rows,
    examples,
    files,
    numbered,
    sides,
    skipped,
    write,
    write_images,
    write_parquet,
    write_source,
    write_tar,
)

from mesh_dalle.cli.main import main
from mesh_dalle.datasets.manifest import Manifest, read_manifest


def plainly(*words):
    return main(["build-dataset", *map(str, words)])


def test_an_eval_source_is_all_that_is_held_out_even_where_another_source_has_it(root, out):
    write_tar(root / "a.tar", range(200))
    held_out = write_tar(root / "b.tar", range(200, 203))
    assert plainly("--out", out, "--image-size", 8, root, "--eval-source", held_out) == 0
    assert sides(out) == [list(range(200)), [200, 201, 202]]


def by_column(root):
    write_images(root, "a.png", "b.png")
    return write(root / "list.csv", "image,caption,Split\na.png,cat,train\nb.png,dog,Validation\n")


def by_folder(root):
    write_images(root, "train/cats/a.png", "test/cats/b.png")
    return root


def by_path(root):
    write_images(root, "train2017/a.png", "val2017/b.png")
    return write(root / "list.csv", "train2017/a.png,cat\nval2017/b.png,dog\n")


def by_file_name(root):
    for number, name in enumerate(("train", "validation")):
        write_parquet(root / f"data/{name}-00000-of-00001.parquet", embedded_rows([number]))
    return root


def by_dataset(root):
    assert build(by_column(root), root / "built", "--keep-splits") == 0
    return root / "built"


@pytest.mark.parametrize("layout", [by_column, by_folder, by_path, by_file_name, by_dataset])
def test_a_sources_own_split_is_pointed_out_and_then_kept(root, out, capsys, layout):
    source = layout(root)
    assert build(source, out) == 0 and sides(out) == [[0, 1], []]
    assert "--keep-splits --overwrite" in capsys.readouterr().err
    assert build(source, out, "--keep-splits", "--overwrite") == 0 and sides(out) == [[0], [1]]
    assert "--keep-splits" not in capsys.readouterr().err


def test_a_split_of_unknown_name_is_not_guessed(root, out):
    write_images(root, "a.png", "b.png")
    source = write(root / "list.csv", "image,caption,split\na.png,cat,train\nb.png,dog,fold 2\n")
    assert built(source, out, "--keep-splits", "--max-skipped", 1) == {0: ["cat"]}
    assert skipped(out, "reason") == [("unknown split",)]


OPTIONS = ("--shard-size", 10, "--eval-fraction", 0.3, "--seed", 3)


def test_appending_keeps_the_shards_tokenizer_and_split(root, out, tmp_path, capsys):
    first, second = write_tar(root / "a.tar", range(30)), write_tar(root / "b.tar", range(30, 60))
    assert build(first, out, *OPTIONS) == build([first, second], tmp_path / "at once", *OPTIONS) == 0
    before = files(out)
    assert plainly(second, "--out", out, "--append") == 0
    assert sides(out) == sides(tmp_path / "at once") and contents(out) == numbered(sides(out)[0])
    assert {name for name in before if files(out)[name] != before[name]} == {"manifest.json"}
    assert read_manifest(str(out)).build["rows"] == 60 and main(["inspect", str(out)]) == 0

    after = files(out)
    assert build(first, out, *OPTIONS) == plainly(second, "--out", out, "--append") == 0
    assert plainly(second, "--out", out, "--append", "--seed", 4) == 2
    assert "built with --seed 3" in capsys.readouterr().err and files(out) == after
    (out / "train-00000.tfrecords").unlink()
    assert build(first, out, *OPTIONS) == 2
    assert f"append {second} again" in capsys.readouterr().err


def test_appending_a_folder_that_has_grown_adds_only_what_is_new(root, out):
    assert build(write_source(root, 8), out) == 0
    assert built(write_source(root, 10), out, "--append") == numbered(range(10))
    assert skipped(out, "reason") == [("duplicate",)] * 8


def test_an_interrupted_or_refused_append_leaves_the_dataset_whole(root, out, tmp_path, monkeypatch):
    first, second = write_source(root, 5), write_tar(root / "b.tar", range(5, 40))
    write(second, second.read_bytes()[:-12_000])
    for folder in (out, tmp_path / "clean"):
        assert build(first, folder, *OPTIONS) == 0
    before = examples(out)
    assert plainly(second, "--out", out, "--append", "--max-skipped", 0) == 2
    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "write", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert plainly(second, "--out", out, "--append") == 130
    assert examples(out) == before
    for folder in (out, tmp_path / "clean"):
        assert plainly(second, "--out", folder, "--append") == 0
    assert files(out) == files(tmp_path / "clean") and skipped(out, "reason") == [("damaged archive",)]


def test_captions_are_not_appended_to_a_dataset_without_a_tokenizer(root, out, tmp_path, capsys):
    captioned = write_tar(tmp_path / "a.tar", [1])
    write_images(root, "a.png")
    assert build(root, out) == 0 and build(captioned, out, "--append") == 2
    assert "more source of a new dataset" in capsys.readouterr().err
    assert built([out, captioned], tmp_path / "both") == {0: []} | numbered([1])
