"""Caption lists as people save them."""

import pytest
from dataset_fixtures import build, built, contents, files, skipped, write, write_images

CLEAN = 'image_path,caption\npics/a.png,a red cat\npics/é 猫.png,"café, 猫"\npics/c.png,"the ""big"" one"\n'
EXPECTED = {0: ["a red cat"], 1: ["café, 猫"], 2: ['the "big" one']}
TABBED = 'pics/a.png\ta red cat\npics/é 猫.png\tcafé, 猫\npics/c.png\tthe "big" one\n'
JSON_LINES = (
    '{"image_path": "pics/a.png", "caption": "a red cat"}\n{"image_path": "pics/é 猫.png", "caption": "café, 猫"}\n'
    '{"image_path": "pics/c.png", "caption": ["the \\"big\\" one"]}\n'
)
SAME_AS_CLEAN = {
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "blank-lines.csv": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "semicolons.csv": "image_path;caption\n" + TABBED.replace("\t", ";"),
    "header-case.csv": CLEAN.replace("image_path,caption", " Image Path , CAPTION"),
    "title.csv": "My pictures, and their captions\nsep=,\n" + CLEAN,
    "backslashes.csv": CLEAN.replace("pics/", ".\\pics\\"),
    "decomposed-accents.csv": CLEAN.replace("é", "e\u0301"),
    "spaces.csv": CLEAN.replace(".png,", ".png , ").replace("\n", " \n"),
    "empty-columns.csv": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "unquoted.csv": "image_path,caption\n" + TABBED.replace("\t", ","),
    "line-break-in-cell.csv": CLEAN.replace("café, ", "café,\n"),
    "header-again.csv": CLEAN.replace("pics/c", "\ufeffimage_path,caption\npics/c"),
    "no-header.csv": CLEAN.partition("\n")[2],
    "no-header.tsv": TABBED,
    "tabs.txt": "file\ttext\n" + TABBED,
    "windows.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n").replace("pics/", "pics\\\\"),
    "lines.json": JSON_LINES.replace("image_path", "File Name"),
    "colour-codes.csv": CLEAN.replace("a red", "\x1b[1;32ma\x1b[0m red"),
    "flickr.token": TABBED.replace(".png", ".png#0"),
    "flickr-from-a-spreadsheet.txt": CLEAN.partition("\n")[2].replace(".png,", ".png#0;"),
    "flickr-with-more-columns.tsv": "image\ttext\tnote\n" + TABBED.replace(".png", ".png#0").replace("\n", "\tok\n"),
    "array.jsonl": "[\n" + ",\n".join(JSON_LINES.splitlines()) + "\n]",
    "array.json": f"[{','.join(JSON_LINES.splitlines())}]",
}


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    write_images(tmp_path / "pics", "a.png", "é 猫.png", "c.png")


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_gives_the_same_dataset_as_the_clean_file(tmp_path, name):
    assert built(write(tmp_path / "clean.csv", CLEAN), tmp_path / "clean") == EXPECTED
    assert build(write(tmp_path / name, SAME_AS_CLEAN[name]), tmp_path / "out") == 0
    assert files(tmp_path / "out") | {"manifest.json": None} == files(tmp_path / "clean") | {"manifest.json": None}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "image,text\npics/a.png,café\n"), ("a.jsonl", '{"image": "pics/a.png", "text": "café"}')],
)
def test_another_encoding_is_named_and_then_read(tmp_path, capsys, encoding, name, text):
    source = write(tmp_path / name, text.encode(encoding))
    assert build(source, tmp_path / "out") == 2
    assert "not UTF-8 text" in capsys.readouterr().err
    assert built(source, tmp_path / "out", "--encoding", encoding) == {0: ["café"]}


def test_stray_quotes_swallow_no_rows(tmp_path):
    text = 'image\tcaption\npics/a.png\t"open\npics/é 猫.png\t"hi" she said\npics/c.png\tsix inches"\n'
    assert built(write(tmp_path / "a.tsv", text), tmp_path / "a") == {
        0: ['"open'],
        1: ['"hi" she said'],
        2: ['six inches"'],
    }
    text = 'image,caption\npics/a.png,"open\npics/c.png,shut"\n'
    assert built(write(tmp_path / "b.csv", text), tmp_path / "b") == {0: ['"open'], 2: ['shut"']}


def test_bad_rows_are_listed_by_their_line_in_the_file(tmp_path):
    text = 'image,caption,year\n\npics/a.png,"two\nlines",1\npics/c.png,this, or that,2\npics/c.png\n,nothing,3\n'
    assert built(write(tmp_path / "a.csv", text), tmp_path / "out", "--max-skipped", 1) == {0: ["two lines"]}
    assert skipped(tmp_path / "out", "line", "reason") == [(5, "broken line"), (6, "no caption"), (7, "missing image")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Bild,de,en\npics/a.png,katze,cat\n"),
        ("a.jsonl", '{"Bild": "pics/a.png", "de": "katze", "en": "cat"}'),
    ],
)
def test_unusual_columns_are_asked_for(tmp_path, capsys, name, text):
    source, out = write(tmp_path / name, text), tmp_path / "out"
    assert build(source, out) == 2
    assert "--image-column" in capsys.readouterr().err
    assert build(source, out, "--image-column", "bild") == 2
    assert "no caption column among 'Bild', 'de', 'en'" in capsys.readouterr().err
    assert build(source, out, "--image-column", "bild", "--caption-column", "en", "--caption-column", "de") == 0
    assert contents(out) == {0: ["cat", "katze"]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cc3m.tsv", "a cat, asleep\thttps://example.com/a.jpg?w=1,2\n"),
        ("cc12m.tsv", "https://example.com/a\ta cat\n"),
        ("header.tsv", "caption\turl\na cat\thttps://example.com/a.jpg\n"),
        ("urls.txt", "https://example.com/a.jpg\n"),
        ("urls.jsonl", '{"url": "https://example.com/a.jpg", "caption": "a cat"}\n'),
    ],
)
def test_a_list_of_urls_points_to_img2dataset(tmp_path, capsys, name, text):
    assert build(write(tmp_path / name, text), tmp_path / "out") == 2
    assert "lists URLs, not files. Download the images with img2dataset" in capsys.readouterr().err
