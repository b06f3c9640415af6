"""No picture is on both sides of the split, under any name, size or caption."""

import io
import os
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from dataset_fixtures import build, examples, photo, photo_of, plainly, saved, skipped, token_lists, write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from mesh_dalle import storage
from mesh_dalle.config.common_keys import DatasetConfig
from mesh_dalle.datasets.build import sides
from mesh_dalle.datasets.manifest import read_manifest
from mesh_dalle.datasets.splits import find_splits
from mesh_dalle.datasets.tokenizer import Tokenizer

# The first two hold the very same pixels.
COPIES = {
    "a.png": lambda image: image,
    "b.bmp": lambda image: image,
    "c.jpg": lambda image: image,
    "d.png": lambda image: image.resize((60, 40), Image.Resampling.LANCZOS),
    "e.jpg": lambda image: image.resize((300, 200)),
}


def copy(folder, number, kind="a.png", caption=None):
    path = saved(folder / f"{number}{kind}", COPIES[kind](photo(number)))
    write(Path(f"{path}.txt"), caption or f"photo {number}")
    return Path(path)


def photos(out, count=40):
    return [Counter(photo_of(each, range(count)) for each in examples(out, split)) for split in ("train", "eval")]


@pytest.mark.parametrize("how", [*COPIES, "link", "dataset", "wildcard"])
def test_a_picture_of_the_eval_source_is_not_trained_on(root, out, tmp_path, how):
    held_out, sources = copy(tmp_path / "held", 0), [root]
    copy(root, 1)
    if how == "link":
        (root / "link.png").symlink_to(held_out)
        write(root / "link.txt", "a link")
    elif how == "dataset":
        assert build(copy(tmp_path / "other", 0), tmp_path / "merged", "--image-size", 16) == 0
        sources.append(tmp_path / "merged")
    else:
        sources.append(held_out if how == "wildcard" else copy(tmp_path / "other", 0, how))
    assert build(sources, out, "--eval-source", held_out.parent) == 0
    assert list(map(set, photos(out))) == [{1}, {0}]


def test_near_copies_stay_as_records_and_the_split_is_the_same_at_every_size(root, tmp_path):
    for number in range(40):
        for kind in COPIES:
            copy(root, number, kind)
    found = []
    for size, more in {8: (), 24: ("--background", "black"), 130: ("--shard-size", 50)}.items():
        assert build(root, tmp_path / str(size), "--eval-fraction", 0.3, "--image-size", size, *more) == 0
        found.append(photos(tmp_path / str(size)))
    train, held_out = found[0]
    assert found == [found[0]] * 3 and not train.keys() & held_out.keys()
    assert 5 < len(held_out) < 20 and train + held_out == dict.fromkeys(range(40), 4)


def test_a_large_jpeg_has_one_identity_whatever_size_is_stored(root, tmp_path):
    saved(root / "a.jpg", photo(0, (2400, 1600)))
    assert all(build(root, tmp_path / str(size), "--image-size", size) == 0 for size in (8, 600))
    assert examples(tmp_path / "8")[0]["identity"] == examples(tmp_path / "600")[0]["identity"]


def test_pictures_that_differ_in_one_small_colour_are_different_pictures(root, out):
    for number, tone in enumerate([(247, 222, 206), (243, 210, 162), (213, 171, 136), (175, 126, 87), (124, 83, 62)]):
        ImageDraw.Draw(image := photo(0, (72, 72))).ellipse([28, 8, 44, 24], tone)
        saved(root / f"{number}.png", image)
    assert build(root, out) == 0 and len(examples(out)) == 5 and read_manifest(str(out)).build["near_copies"] == 0


def test_a_long_chain_of_copies_is_cut_where_it_would_join_the_sides(root, out, tmp_path):
    frames = [np.uint8(np.asarray(photo(0)) * 0.5 + 2 * n) for n in range(2 * sides.LARGEST_HELD_OUT)]
    for number, frame in enumerate(frames):
        saved((root if number else tmp_path / "held") / f"{number}.png", frame)
    assert build(root, out, "--eval-source", tmp_path / "held") == 0 and len(examples(out, "eval")) == 1
    left_out = {image for image, reason in skipped(out, "image", "reason") if reason == "on the other side"}
    assert "1.png" in left_out and len(examples(out)) == len(frames) - 1 - len(left_out) > 50


def test_a_stored_dataset_takes_an_append_and_keeps_its_split(root, tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/dataset", tmp_path / "dataset")
    before = {split: [each["image"][0] for each in examples(out, split)] for split in ("train", "eval")}
    write(root / "same.png", before["eval"][0])
    saved(
        root / "near.jpg",
        Image.open(io.BytesIO(before["eval"][1])).resize((64, 64), Image.Resampling.NEAREST),
        quality=95,
    )
    saved(root / "new.png", photo(0))
    assert plainly(root, "--out", out, "--append", "--caption-template", "{name}") == 0
    after = {split: examples(out, split) for split in before}
    for split, stored in before.items():
        assert [each["image"][0] for each in after[split][: len(stored)]] == stored
    decode = Tokenizer.load(str(out)).decode
    assert decode(token_lists(after["eval"][0])[-1]) == "same" and len(after["train"]) + len(after["eval"]) == 14
    assert "near" in [decode(each["caption"]) for each in after["eval"]]


def interrupted_once(words, writes):
    """Stops the command as it is about to put one of its files in place, and then runs it again."""
    left, rename = iter(range(writes)), storage.Local.rename

    def counted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return rename(*arguments)

    with mock.patch.object(storage.Local, "rename", counted):
        status = plainly(*words)
    return plainly(*words) if status == 130 else status


ROWS = st.lists(
    st.tuples(st.integers(0, 11), st.sampled_from([*COPIES, "damaged"])), min_size=1, max_size=10, unique=True
)
STEPS = st.tuples(st.sampled_from(["append", "append held out", "merge"]), ROWS, st.integers(0, 14))


@settings(max_examples=30)
@given(first=ROWS, steps=st.lists(STEPS, min_size=1, max_size=3), seed=st.integers(0, 9), writes=st.integers(0, 14))
def test_over_builds_appends_merges_and_interruptions_no_picture_straddles_or_changes_side_and_no_row_is_lost(
    tmp_path_factory, first, steps, seed, writes
):
    home = tmp_path_factory.mktemp("story")
    fresh = ("--image-size", 16, "--shard-size", 3, "--seed", seed, "--max-skipped", 1)
    out, side_of, expected, rows = home / "out", {}, set(), 0
    assert plainly(copy(home / "anchor", 12), "--out", home / "trained", *fresh, "--eval-fraction", 0) == 0

    for step, (action, files, stop) in enumerate([("build", first, writes), *steps]):
        folder, captions = home / f"source{step}", {}
        for number, kind in files:
            caption = f"step{step} {number}{kind}"
            path = copy(folder, number, "c.jpg" if kind == "damaged" else kind, caption)
            if kind == "damaged":
                os.replace(f"{path}.txt", folder / f"{number}damaged.txt")
                path = write(path.replace(folder / f"{number}damaged.jpg"), b"<html>")
                if (number, "c.jpg") in files:
                    copy(folder, number, "c.jpg", f"step{step} {number}c.jpg")
            captions[path.name] = number, caption
        is_usable = any(kind != "damaged" for _, kind in files)
        if action.startswith("append"):
            words = ("--eval-source", folder) if "held" in action else (folder,)
            assert interrupted_once((*words, "--out", out, "--append", "--max-skipped", 1), stop) == (
                0 if is_usable else 2
            )
            rows += len(files)
        else:
            earlier, out = out if step else home / "trained", home / f"out{step}"
            assert interrupted_once((folder, earlier, "--out", out, *fresh, "--eval-fraction", 0.4), stop) == 0
            rows = len(files) + sum(map(read_manifest(str(earlier)).records, ("train", "eval")))

        train, held_out = photos(out, 13)
        assert not train.keys() & held_out.keys()
        now = dict.fromkeys(train, "train") | dict.fromkeys(held_out, "eval")
        assert now.items() >= side_of.items()
        side_of, decode, found = now, Tokenizer.load(str(out)).decode, [*examples(out), *examples(out, "eval")]
        stored = {(photo_of(each, range(13)), decode(ids)) for each in found for ids in token_lists(each)}
        refused = {name for name, (number, _) in captions.items() if "held" in action and number in train}
        expected |= {row for name, row in captions.items() if "damaged" not in name and name not in refused}
        assert stored == expected | {(12, "photo 12")}
        counts = read_manifest(str(out)).build
        if all("damaged" in name or name in refused for name in captions) and action.startswith("append"):
            rows -= len(files)  # an append that adds nothing leaves the dataset as it was
        assert rows == counts["rows"] == len(found) + counts["rows_merged"] + len(skipped(out, "reason"))


def test_a_training_glob_leaves_out_the_files_that_evaluation_reads(root, out):
    for number, folder in enumerate(["cats", "cats", "val"]):
        copy(root / folder, number)
    splits = find_splits(DatasetConfig(train_path=f"{root}/*/*.png", eval_path=f"{root}/val/*.png"))
    assert [[Path(file.path).name for file in split.files] for split in splits.present] == [
        ["0a.png", "1a.png"],
        ["2a.png"],
    ]
    assert build(root / "cats", out, "--eval-source", root / "val") == 0
    for train, held_out in [(f"{out}/*.tfrecords", str(out)), (str(out), f"{out}/*.tfrecords")]:
        assert [
            split.records for split in find_splits(DatasetConfig(train_path=train, eval_path=held_out)).present
        ] == [2, 1]


def test_a_test_folder_that_is_appended_to_its_train_folder_is_held_out(root, out):
    assert build(copy(root / "train", 0).parent, out) == build(copy(root / "test", 1).parent, out, "--append") == 0
    assert list(map(set, photos(out))) == [{0}, {1}]


def test_a_lists_split_is_kept_though_its_captions_are_not(root, out):
    for number in range(3):
        saved(root / f"{number}.png", photo(number))
    write(root / "metadata.csv", "file_name,text,split\n0.png,a,train\n1.png,b,test")
    assert build(root, out, "--no-captions") == 0 and list(map(set, photos(out))) == [{0, 2}, {1}]


def test_white_pictures_on_a_transparent_ground_are_told_apart(root, out):
    for number in range(4):
        (icon := Image.new("RGB", (96, 64), "white")).putalpha(photo(number).getchannel(0))
        saved(root / f"{number}.png", icon)
    assert build(root, out, "--background", "black") == 0 and read_manifest(str(out)).build["near_copies"] == 0


def test_a_padded_dataset_without_identities_is_merged_only_with_pictures_that_are_padded_too(
    root, out, tmp_path, capsys
):
    stored, sources = tmp_path / "stored", [copy(root, 0), copy(root, 1)]
    assert build(sources[0], stored, "--eval-source", sources[1], "--fit", "pad") == 0
    write(stored / "manifest.json", (stored / "manifest.json").read_text().replace('"identities"', '"absent"'))
    assert build([stored, root], out) == 2 and "--fit pad --background white" in capsys.readouterr().err
    assert build([stored, root], out, "--fit", "pad") == 0
    assert [len(examples(out, split)) for split in ("train", "eval")] == [1, 1]
