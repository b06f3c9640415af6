import io

import numpy as np
from PIL import Image

from mesh_dalle.datasets.sheets import contact_sheet, png_bytes


def flat(colour):
    return np.full((32, 32, len(colour)), colour, np.uint8)


def region(sheet, colour):
    rows, columns = np.nonzero((sheet == colour).all(axis=-1))
    return rows.min(), columns.min(), len(rows)


def test_pictures_are_enlarged_whole_and_laid_out_by_rows():
    sheet = contact_sheet([flat([255, 0, 0]), flat([0, 255, 0]), flat([99])], columns=2)
    red, green, grey = (region(sheet, colour) for colour in ([255, 0, 0], [0, 255, 0], [99, 99, 99]))
    assert red[2] == green[2] == grey[2] == 128 * 128
    assert red[0] == green[0] < grey[0] and red[1] == grey[1] < green[1]


def test_a_long_caption_wraps_under_its_own_picture():
    pictures = [flat([255, 0, 0]), flat([0, 255, 0])]
    short, long = (contact_sheet(pictures, [caption, ""]) for caption in ("cat", "a café 猫 " * 50 + "x" * 500))
    assert short.shape[1] == long.shape[1] and short.shape[0] < long.shape[0] < 2 * short.shape[0]
    top, left, _ = region(long, [0, 255, 0])
    assert long[top + 128 :, :left].min() < 100 < long[top + 128 :, left:].min()


def test_png_bytes_is_lossless():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    assert (np.asarray(Image.open(io.BytesIO(png_bytes(pixels)))) == pixels).all()
    assert (np.asarray(Image.open(io.BytesIO(png_bytes(pixels[..., :1])))) == pixels[..., 0]).all()


def test_what_is_clear_shows_a_chequered_ground():
    assert len(np.unique(contact_sheet([flat([255, 0, 0, 0])])[8:-8, 8:-8].reshape(-1, 3), axis=0)) == 2


def test_every_script_has_its_own_letters_and_hebrew_runs_from_the_right():
    def label(text):
        return contact_sheet([flat([255])], [text])[136:, :, 0] < 128

    letters = "猫犬한글ДЖωψकखกขبتאבሀለé🦊🐺"
    assert len({label(letter).tobytes() for letter in letters}) == len(letters)
    assert (label("אב") == label("\u202dבא\u202c")).all()
