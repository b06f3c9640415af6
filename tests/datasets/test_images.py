import io
import struct
import zlib

import numpy as np
import pytest
from dataset_fixtures import numbered_png, saved
from PIL import Image, ImageCms

from mesh_dalle.datasets.build import images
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
    pixels = images.load_image(saved(tmp_path / name, image, **options), 64, background=background)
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
    assert (images.load_image(path, 2) == COLOURS).all()
    expected = np.pad(np.pad(COLOURS, ((0, 0), (1, 1), (0, 0))), ((1, 1), (0, 0), (0, 0)), constant_values=255)
    assert (images.load_image(path, 4, "pad") == expected).all()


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
        images.fitted(png_claiming(side), 8)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "tif", "bmp", "avif"])
def test_a_file_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    saved(path, np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=rf"a\.{suffix} \((truncated|unreadable) image"):
        images.load_image(str(path), 8)


def test_heic_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = saved(tmp_path / "a.heic", np.rot90(QUARTERS), exif=exif.tobytes(), quality=95)
    assert difference(images.load_image(path, 64), QUARTERS) < 6


def profile_with_red_and_blue_exchanged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "RGB"), ("a.heic", "RGB")]
)
def test_a_colour_profile_is_converted_to_srgb_and_the_background_is_not(tmp_path, name, mode):
    stored = Image.fromarray(QUARTERS[:32, :, ::-1])
    stored = stored.quantize(4) if mode == "P" else stored.convert(mode)
    path = saved(tmp_path / name, stored, icc_profile=profile_with_red_and_blue_exchanged())
    pixels = images.load_image(path, 64, "pad", (255, 0, 0))
    assert difference(pixels[16:48], QUARTERS[:32]) < 4 and (pixels[0] == (255, 0, 0)).all()


def encoded(image_format, **options):
    noisy = (QUARTERS + np.random.default_rng(0).integers(0, 20, QUARTERS.shape)).astype(np.uint8)
    Image.fromarray(noisy).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def chunk(kind, body, checksum=None):
    return struct.pack(">I", len(body)) + kind + body + (checksum or struct.pack(">I", zlib.crc32(kind + body)))


PNG, JPEG, WEBP = encoded("PNG"), encoded("JPEG"), encoded("WEBP", xmp=b"x" * 100)
BULK = zlib.compress(bytes(17 << 20))
AROUND_THE_PIXELS = {
    "a huge profile": (PNG, PNG[:33] + chunk(b"iCCP", b"p\0\0" + BULK) + PNG[33:]),
    "huge text": (PNG, PNG[:33] + chunk(b"zTXt", b"k\0\0" + BULK) + PNG[33:]),
    "huge text after the pixels": (PNG, PNG[:-12] + chunk(b"zTXt", b"k\0\0" + BULK) + PNG[-12:]),
    "a wrong checksum": (PNG, PNG[:33] + chunk(b"tEXt", b"k\0v", b"oops") + PNG[33:]),
    "text cut short": (PNG, PNG[:-12] + chunk(b"tEXt", b"k\0" + b"v" * 99)[:-50]),
    "no end chunk": (PNG, PNG[:-12]),
    "a broken profile": (PNG, encoded("PNG", icc_profile=profile_with_red_and_blue_exchanged()[:140])),
    "no end marker": (JPEG, JPEG[:-2]),
    "progressive, and no end marker": (encoded("JPEG", progressive=True), encoded("JPEG", progressive=True)[:-2]),
    "a short JFIF segment": (JPEG, JPEG[:2] + b"\xff\xe0\x00\x07JFIF\0" + JPEG[2:]),
    "WebP's metadata cut short": (WEBP, WEBP[:-50]),
}


@pytest.mark.parametrize("flaw", AROUND_THE_PIXELS)
def test_damage_or_bulk_outside_the_pixels_costs_nothing(flaw):
    clean, flawed = AROUND_THE_PIXELS[flaw]
    assert (images.fitted(flawed, 64) == images.fitted(clean, 64)).all()


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("missing", [8, 30, 200])
def test_a_jpeg_that_lacks_a_few_pixels_is_not_salvaged(progressive, missing):
    with pytest.raises(images.BadImage, match="truncated"):
        images.fitted(encoded("JPEG", progressive=progressive)[:-missing], 64)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (np.float32(64), 64),
        (np.float32(192), 192),
        (np.float32(0.75), 191),
        (np.int32(192), 192),
        (np.int32(49344), 192),
    ],
)
def test_grey_of_floats_and_wide_integers_keeps_its_level(tmp_path, value, shown):
    assert (images.load_image(saved(tmp_path / "a.tif", np.full((8, 8), value)), 8) == shown).all()


@pytest.mark.parametrize("value", [np.float32(4), np.float32(3000), np.float32(-1), np.int32(4000), np.int32(1 << 20)])
def test_grey_whose_range_cannot_be_known_is_refused(tmp_path, value):
    with pytest.raises(UserError, match="unknown range"):
        images.load_image(saved(tmp_path / "a.tif", np.full((8, 8), value)), 8)


def test_display_p3_in_a_heic_file_without_a_profile_becomes_srgb(tmp_path):
    options = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6, "full_range_flag": 1}
    path = saved(tmp_path / "a.heic", np.full((64, 64, 3), (200, 100, 50), np.uint8), quality=100, **options)
    assert difference(images.load_image(path, 8), np.array([[[215, 93, 31]]])) < 2


@pytest.mark.parametrize(
    ("content", "said"),
    [(b'<?xml version="1.0"?>\n<svg\n width="3"/>', "an SVG drawing"), (b"\xff\x0a" + bytes(99), "JPEG XL")],
)
def test_a_format_that_is_not_read_is_not_called_damaged(content, said):
    with pytest.raises(images.BadImage, match=f"unsupported format: {said}"):
        images.fitted(content, 8)
