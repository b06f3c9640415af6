import io
import struct
import zlib

import numpy as np
import pytest
from dataset_fixtures import numbered_png, saved
from PIL import Image

from mesh_dalle.datasets import images
from mesh_dalle.errors import UserError

# Four different quarters, so that any turn or flip shows.
COLOURS = np.array([[(220, 30, 30), (30, 200, 30)], [(30, 30, 210), (230, 220, 40)]], np.uint8)
QUARTERS = COLOURS.repeat(32, axis=0).repeat(32, axis=1)
PICTURE = Image.fromarray(QUARTERS)
RAMP = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (64, 1))
LEFT_HALF = np.tile(np.arange(64) < 32, (64, 1))


def difference(pixels, expected):
    expected = expected if expected.ndim == 3 else expected[..., None]
    return np.abs(pixels.astype(int) - expected).mean()


@pytest.mark.parametrize("suffix", ["jpg", "webp", "png", "tif", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, orientation, suffix):
    wide = np.pad(QUARTERS, ((0, 0), (16, 16), (0, 0)), "edge")
    turned = wide.transpose(1, 0, 2)
    stored = [
        wide,
        wide[:, ::-1],
        wide[::-1, ::-1],
        wide[::-1],
        turned,
        turned[::-1],
        turned[::-1, ::-1],
        turned[:, ::-1],
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = saved(tmp_path / f"a.{suffix}", stored[orientation - 1], exif=exif)
    assert difference(images.load_image(path, 64), QUARTERS) < 6


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("palette.png", PICTURE.quantize(4), {}, QUARTERS),
        ("cmyk.jpg", PICTURE.convert("CMYK"), {"quality": 95}, QUARTERS),
        ("cmyk.tif", PICTURE.convert("CMYK"), {}, QUARTERS),
        ("progressive.jpg", PICTURE, {"progressive": True, "subsampling": 0}, QUARTERS),
        ("broken-exif.png", PICTURE, {"exif": b"Exif\0\0nonsense"}, QUARTERS),
        ("really-a-png.jpg", PICTURE, {"format": "PNG"}, QUARTERS),
        ("plain.bmp", PICTURE, {}, QUARTERS),
        ("grey.jpg", RAMP, {}, RAMP),
        ("one-bit.png", LEFT_HALF, {}, LEFT_HALF * 255),
        ("sixteen-bit.png", RAMP.astype(np.uint16) * 257, {}, RAMP),
        ("sixteen-bit.tif", RAMP.astype(">u2") * 257, {}, RAMP),
        ("float.tif", RAMP.astype(np.float32) / 255, {}, RAMP),
        *(
            (
                f"frames.{suffix}",
                PICTURE,
                {"save_all": True, "append_images": [PICTURE.rotate(90)], "lossless": True},
                QUARTERS,
            )
            for suffix in ("gif", "webp", "png", "tif")
        ),
        ("frames.mpo", PICTURE, {"save_all": True, "append_images": [PICTURE.rotate(90)], "subsampling": 0}, QUARTERS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_colour_modes_and_first_frames(tmp_path, name, image, options, expected):
    assert difference(images.load_image(saved(tmp_path / name, image, **options), 64), expected) < 2


@pytest.mark.parametrize("background", [images.WHITE, (0, 90, 200)])
@pytest.mark.parametrize(
    ("name", "image", "options", "alpha"),
    [
        ("rgba.png", np.dstack([np.zeros_like(QUARTERS), RAMP]), {}, RAMP / 255),
        ("rgba.webp", np.dstack([np.zeros_like(QUARTERS), RAMP]), {"lossless": True}, RAMP / 255),
        ("grey-alpha.png", np.dstack([RAMP * 0, RAMP]), {}, RAMP / 255),
        ("index.gif", Image.fromarray(LEFT_HALF).convert("P"), {"transparency": 255, "optimize": False}, ~LEFT_HALF),
        (
            "colour-key.png",
            Image.fromarray(LEFT_HALF.astype(np.uint8) * 9).convert("RGB"),
            {"transparency": (9, 9, 9)},
            ~LEFT_HALF,
        ),
        ("sixteen-bit-key.png", LEFT_HALF.astype(np.uint16) * 999, {"transparency": 999}, ~LEFT_HALF),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_black_with_transparency_shows_the_background(tmp_path, name, image, options, alpha, background):
    pixels = images.square(saved(tmp_path / name, image, **options), 64, background=background)
    assert difference(pixels, (1.0 - alpha[..., None]) * background) < 1


@pytest.mark.parametrize("side", [100, 120, 200, 500])
def test_shrinking_averages_away_stripes_too_fine_to_show(tmp_path, side):
    stripes = np.tile(np.arange(side, dtype=np.uint8) % 2 * 255, (side, 1))
    assert images.load_image(saved(tmp_path / "a.png", stripes), 64).std() < 30  # bilinear leaves about 70


@pytest.mark.parametrize("size", [16, 34, 44, 50, 100])
def test_every_scale_keeps_the_picture(tmp_path, size):
    expected = COLOURS.repeat(size // 2, axis=0).repeat(size // 2, axis=1)
    assert difference(images.load_image(saved(tmp_path / "a.png", QUARTERS), size), expected) < 2


def test_crop_keeps_the_centre_and_pad_keeps_everything(tmp_path):
    path = saved(tmp_path / "a.png", np.pad(QUARTERS, ((0, 0), (32, 32), (0, 0))))
    assert (images.square(path, 2) == COLOURS).all()
    expected = np.pad(np.pad(COLOURS, ((0, 0), (1, 1), (0, 0))), ((1, 1), (0, 0), (0, 0)), constant_values=255)
    assert (images.square(path, 4, "pad") == expected).all()


@pytest.mark.parametrize(("image_format", "tolerance"), [("png", 0), ("jpeg", 3)])
def test_stored_files_keep_their_colours(image_format, tolerance):
    stored = Image.open(io.BytesIO(images.encode(QUARTERS, image_format)))
    assert stored.format == image_format.upper()
    assert difference(np.asarray(stored), QUARTERS) <= tolerance


def png_claiming(side):
    png = numbered_png(0)
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_before_decoding(side):
    with pytest.raises(images.BadImage, match="oversized image"):
        images.square(png_claiming(side), 8)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "tif", "bmp", "avif"])
def test_a_file_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    saved(path, np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=rf"a\.{suffix} \((truncated|unreadable) image"):
        images.load_image(str(path), 8)
