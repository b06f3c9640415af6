"""Pictures that are not square, pixel art, and transparency, from their files to a training batch."""

import io
import json
import shutil
from pathlib import Path

import harness
import numpy as np
import pytest
from PIL import Image, ImageDraw
from shapes import refusal, run

import mesh_dalle
from mesh_dalle.config.loading import replace
from mesh_dalle.datasets.build import images
from mesh_dalle.datasets.examples import examples_of
from mesh_dalle.datasets.splits import find_splits
from mesh_dalle.training.assessment import first_examples

ORANGE, HIDDEN = (200, 90, 30), (0, 255, 255, 0)


def disc(width=90, height=90):
    image = Image.new("RGBA", (width, height), HIDDEN)
    ImageDraw.Draw(image).ellipse([width // 9, height // 9, width * 8 // 9, height * 8 // 9], (*ORANGE, 255))
    return image


def build(tmp_path, image, *options, out="out"):
    (tmp_path / "in").mkdir(exist_ok=True)
    image.save(tmp_path / "in" / "a.png")
    run("build-dataset", tmp_path / "in", "--out", tmp_path / out, "--workers", 1, "--eval-fraction", 0, *options)
    return tmp_path / out


def split_of(folder):
    return find_splits(replace(harness.vae_config(), {"dataset.train_path": str(folder)}).dataset).train


def stored(folder):
    return next(examples_of(split_of(folder))).pixels()


def inspected(folder):
    return json.loads(run("inspect", folder, "--json").out)


@pytest.mark.parametrize("spelling", ["24x12", "24X12", "24×12", " 24 x 12 "])
def test_a_crop_keeps_the_middle_of_that_shape(tmp_path, spelling):
    rows = Image.fromarray(np.arange(0, 240, 5, dtype=np.uint8).repeat(24).reshape(48, 24))
    out = build(tmp_path, rows, "--image-size", spelling)
    np.testing.assert_array_equal(stored(out)[..., 0], np.asarray(rows)[18:30])
    assert (report := inspected(out))["image_size"] == "24x12" and report["audit"]["share_cropped"] == 0.75
    assert json.loads((out / "manifest.json").read_text())["format_version"] == 2


def test_a_square_is_one_number_however_it_is_spelt_and_keeps_its_format(tmp_path):
    out = build(tmp_path, disc(), "--image-size", "16x16")
    assert json.loads((out / "manifest.json").read_text()).items() >= {"image_size": 16, "format_version": 1}.items()
    assert mesh_dalle.build_dataset(tmp_path / "in", out, "16x16", append=True).image_size == 16


@pytest.mark.parametrize("size", ["0", "16x0", "16x", "16,8", "-4", "4096x16", "16x8x3", "1.5"])
def test_a_size_that_is_none_is_refused(tmp_path, size):
    said = refusal("build-dataset", tmp_path, "--out", tmp_path / "out", f"--image-size={size}")
    assert "--image-size" in said and "64x32" in said


def test_a_shape_that_the_vae_cannot_divide_is_named_with_one_that_it_can():
    with pytest.raises(mesh_dalle.UserError, match=r"is 16x10, but .* 4 times.* such as 16x12"):
        harness.vae_config(dataset={"train_path": "unused", "image_size": "16x10"})


@pytest.mark.parametrize(("size", "more"), [(200, []), ("70x45", ["--fit", "pad", "--transparent"]), (5, [])])
def test_nearest_adds_no_colour(tmp_path, size, more):
    sprite = np.random.default_rng(0).integers(0, 2, [10, 10, 3], np.uint8) * 255
    found = stored(build(tmp_path, Image.fromarray(sprite), "--image-size", size, "--resample", "nearest", *more))
    assert set(np.unique(found)) == {0, 255}
    assert size != 200 or (found == sprite.repeat(20, 0).repeat(20, 1)).all()


@pytest.mark.parametrize("size", [16, 60, 200])
def test_the_colour_under_clear_pixels_leaves_no_fringe_and_is_not_stored(tmp_path, size):
    found = stored(build(tmp_path, disc(), "--image-size", size, "--transparent")).astype(int)
    opacity = found[..., 3]
    assert ((opacity > 0) & (opacity < 255)).any() and opacity[0, 0] == 0 and opacity[size // 2, size // 2] == 255
    assert abs(found[opacity > 0][:, :3] - ORANGE).max() <= 1 and not found[opacity == 0].any()


def test_padding_is_clear_and_an_opaque_picture_stays_opaque(tmp_path):
    out = build(tmp_path, Image.new("RGB", (30, 60), ORANGE), "--image-size", "16x8", "--fit", "pad", "--transparent")
    assert (stored(out)[:, 6:10] == (*ORANGE, 255)).all() and stored(out)[..., 3].sum() == 32 * 255
    assert inspected(out)["transparent"] and not inspected(out)["audit"]["enlarged"]


@pytest.mark.parametrize("channels", [3, 4])
def test_training_resizes_without_a_fringe_and_an_opaque_vae_sees_white(tmp_path, channels):
    split = split_of(build(tmp_path, disc(), "--image-size", 64, "--transparent"))
    config = harness.vae_config(n_channels=channels, dataset={"train_path": "unused", "image_size": "16x8"})
    (found,) = first_examples(config, split, 1)["image"].astype(int)
    assert found.shape == (8, 16, channels) and found[0, 0, -1] == (0 if channels == 4 else 255)
    assert channels == 3 or abs(found[found[..., 3] > 0][:, :3] - ORANGE).max() <= 2


def test_a_transparent_dataset_is_filled_when_it_is_merged_into_an_opaque_one(tmp_path):
    clear = build(tmp_path, disc(), "--image-size", 16, "--transparent")
    run("build-dataset", clear, "--out", tmp_path / "opaque", "--image-size", 16, "--workers", 1)
    assert stored(tmp_path / "opaque")[0, 0].tolist() == [255, 255, 255]


@pytest.mark.parametrize("option", [["--transparent"], ["--resample", "nearest"]])
def test_an_earlier_releases_dataset_does_not_pass_for_one_with_the_new_options(tmp_path, option):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1" / "dataset", tmp_path / "old")
    said = refusal(
        "build-dataset", build(tmp_path, disc(), "--image-size", 16), "--out", old, "--image-size", 16, *option
    )
    assert "holds a dataset built" in said and option[0] in said


@pytest.mark.parametrize("words", ["--transparent --background red", "--resample nearest --image-format jpeg"])
def test_options_that_undo_each_other_are_refused(tmp_path, words):
    assert "Leave" in refusal("build-dataset", tmp_path, "--out", tmp_path / "out", "--image-size", 8, *words.split())


def test_a_palette_with_a_clear_colour_is_transparent_too():
    disc().quantize(4).save(file := io.BytesIO(), "GIF", transparency=0)
    assert set(np.unique(images.fitted(file.getvalue(), 90, background=None)[..., 3])) == {0, 255}
