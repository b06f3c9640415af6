"""A wide, transparent model that inpaints, and what it and a plain one make of masks."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import shapes
from PIL import Image, ImageOps
from shapes import refusal, run

import mesh_dalle

FIXTURES = Path(__file__).parents[1] / "fixtures"
PLAIN, STICKERS = FIXTURES / "format-1" / "export", FIXTURES / "format-3" / "export"
TOP = np.arange(16).repeat(24).reshape(16, 24) < 8


@pytest.fixture(scope="module")
def model():
    return mesh_dalle.load(STICKERS)


@pytest.fixture(scope="module")
def plain():
    return mesh_dalle.load(PLAIN)


def test_stickers_are_wide_and_clear_around_their_shape(model, tmp_path):
    run("sample", STICKERS, "--prompt", "blue square", "--guidance", 2, "--out", tmp_path)
    (found,) = shapes.pictures(tmp_path)
    assert found.shape == (model.height, model.width, model.channels) == (16, 24, 4) and model.image_size == "24x16"
    assert not found[:, [0, -1]].any() and found[8, 12, 3] == 255 and found[8, 12, :3].argmax() == 2


@pytest.mark.parametrize("settings", [{}, {"guidance": 2, "best_of": 12}])
def test_the_top_is_drawn_to_fit_the_bottom_which_comes_back_exactly(engine, settings):
    model = mesh_dalle.load(STICKERS, engine=engine)
    for channel, colour in enumerate(shapes.COLOURS):
        whole = np.asarray(shapes.sticker(colour, "square", 0))
        found = model.generate("", 8, inpaint=whole, mask=TOP, **settings)
        assert (found[:, 8:] == whole[8:]).all() and (found[:, 5, 12, :3].argmax(-1) == channel).mean() > 0.8


def test_what_lies_under_the_mask_has_no_say(model):
    mask, whole = np.zeros([16, 24], bool), np.array(shapes.sticker("red", "circle", 0))
    mask[3:10, 6:13] = True
    other = np.where(mask[..., None], np.random.default_rng(0).integers(0, 256, whole.shape, np.uint8), whole)
    first, second = (model.generate("red circle", 3, inpaint=x, mask=mask, temperature=9.0) for x in (whole, other))
    assert (first == second).all() and (first[:, ~mask] == whole[~mask]).all() and (first[0] != first[1]).any()


def test_a_mask_reads_the_same_however_it_was_saved(model, tmp_path):
    shapes.sticker("red", "square", 0).resize((96, 64), Image.Resampling.NEAREST).save(image := tmp_path / "image.png")
    mask = Image.fromarray(TOP.repeat(4, 0).repeat(4, 1))
    strokes = Image.merge("LA", [Image.new("L", mask.size, 255), mask.convert("L")])
    (turned := Image.Exif())[0x0112] = 6
    saved = {"1.png": mask, "rgb.jpg": mask.convert("RGB"), "strokes.png": strokes, "p.gif": mask.convert("P")}
    for name, each in (saved | {"16.png": Image.fromarray(np.asarray(mask) * np.uint16(65535))}).items():
        each.save(tmp_path / name)
    mask.convert("L").rotate(90, expand=True).save(tmp_path / "turned.png", exif=turned)
    expected = model.generate("circle", inpaint=Image.open(image).reduce(4), mask=TOP)
    for name in [*saved, "16.png", "turned.png"]:
        np.testing.assert_array_equal(model.generate("circle", inpaint=image, mask=tmp_path / name), expected, name)


def test_clear_pixels_are_the_mask_of_an_opaque_model_which_says_what_it_cannot_see(plain, tmp_path):
    canvas = Image.new("RGBA", (16, 16))
    canvas.paste(Image.fromarray(noise := np.random.default_rng(0).integers(0, 256, [9, 16, 3], np.uint8)))
    said = {}
    for name, image in {"down": canvas, "up": ImageOps.flip(canvas)}.items():
        image.save(file := tmp_path / f"{name}.png")
        said[name] = run("sample", PLAIN, "--prompt", "red square", "--inpaint", file, "--out", tmp_path / name).err
    (down,), (up,) = (shapes.pictures(tmp_path / name) for name in said)
    assert (down[:9] == noise).all() and (up[7:] == noise[::-1]).all() and down[9:].mean() > 50
    assert "cannot see" in said["up"] and "cannot see" not in said["down"]


def test_one_masked_pixel_of_a_large_image_is_redrawn(plain):
    mask, black = np.zeros([64, 64], bool), np.zeros([64, 64, 3], np.uint8)
    mask[33, 33] = True
    assert np.argwhere(plain.generate("red square", inpaint=black, mask=mask, guidance=3)[0].any(-1)).tolist() == [
        [8, 8]
    ]


def test_each_fault_of_a_mask_is_named(model, plain):
    image, wide = np.zeros([16, 24, 3], np.uint8), np.zeros([16, 40, 3], np.uint8)
    for words, which, arguments in [
        ("mask is 16x24 pixels, but its image is 24x16", model, {"inpaint": image, "mask": TOP.T}),
        ("mask is empty", model, {"inpaint": image, "mask": TOP & False}),
        ("brightest pixel has 1 of 255", model, {"inpaint": image, "mask": TOP.astype(np.uint8)}),
        ("empty once the picture is cropped", plain, {"inpaint": wide, "mask": np.indices([16, 40])[1] < 4}),
        ("in colour", model, {"inpaint": image, "mask": shapes.sticker("red", "square", 0)}),
        ("must be uint8", model, {"inpaint": image, "mask": TOP / 1}),
        ("draws transparency", model, {"inpaint": shapes.sticker("red", "square", 0)}),
        ("Nothing is marked", plain, {"inpaint": image}),
        ("needs an image", model, {"mask": TOP}),
        ("Leave one out", model, {"inpaint": image, "mask": TOP, "prime": image}),
        ("mask: There is no image file", model, {"inpaint": image, "mask": "absent.png"}),
    ]:
        with pytest.raises(mesh_dalle.UserError, match=words):
            which.generate("red square", **arguments)


def test_compare_has_a_row_for_each_model_and_guidance_with_the_pictures_of_sample(model, plain, tmp_path):
    prompts, out = ["red square", "青い circle"], tmp_path / "new" / "sheet.png"
    run("compare", PLAIN, STICKERS, *(f"--prompt={x}" for x in prompts), "--guidance", 0, 3, "--seed", 5, "--out", out)
    sheet = np.asarray(Image.open(out))
    for row, guidance in enumerate([0, 3]):
        for column, picture in enumerate(plain.generate(prompts, 2, guidance=guidance, seed=5)):
            assert (sheet[8 + 136 * row :: 8, 184 + 136 * column :: 8][:16, :16] == picture).all()
    assert sheet.shape[1] == 184 + 4 * 136 and all(sheet[8 + 136 * x :, :176][:128].min() < 50 for x in range(4))
    assert "a sheet holds" in refusal("compare", PLAIN, "--prompt", "a", "-n", 300, "--out", out)
    assert ".png" in refusal("compare", PLAIN, "--prompt", "a", "--out", tmp_path)


def test_a_shape_and_transparency_pass_through_every_stage(tmp_path):
    source, out = shapes.write_stickers(tmp_path / "source"), tmp_path / "model"
    quick = itertools.chain(*(["--set", x] for x in ("train_steps=2", "dalle.n_layers=1", "dataset.random_crop=1.0")))
    said = run("train", source, "--out", out, "--minutes", 5, "--image-size", "24x16", "--transparent", *quick).err
    assert "transparent, of 24x16 pixels, in 6x4 tokens" in said and "--transparent" not in said
    run("export", out, "--out", tmp_path / "export")
    for folder in (out / "vae", out / "dalle", tmp_path / "export", tmp_path / "export" / "vae"):
        assert json.loads((folder / "run.json").read_text())["format_version"] == 3
    assert json.loads(run("evaluate", out / "vae", "--json").out)["psnr_db"] > 0
    assert json.loads(run("plan", "--model", out / "dalle.json", "--accelerator", "v5e-8", "--json").out)
    primed = mesh_dalle.load(tmp_path / "export").generate("red square", prime=source.parent / "0.png")
    assert primed.shape == (1, 16, 24, 4)
