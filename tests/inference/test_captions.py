"""`mesh-dalle caption`, with a model that names a picture's colour. tests/extras has the real one."""

import json
from typing import ClassVar

import pytest
import shapes
from PIL import Image

from mesh_dalle.datasets.build.settings import SourceOptions
from mesh_dalle.datasets.build.sources import files
from mesh_dalle.errors import Interrupted
from mesh_dalle.inference import captioner


class ColourNamer:
    device, batch_size = "cpu", 1
    seen: ClassVar[list] = []

    def __init__(self, name):
        self.most = 1 if name == "tires" else 9

    def captions(self, pictures):
        if len(self.seen) == self.most:
            raise Interrupted("Stopped.")
        self.seen.append(list(shapes.COLOURS)[pictures[0][0, 0].argmax()])
        return self.seen[-1:]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(captioner, "Captioner", ColourNamer)
    monkeypatch.setattr(ColourNamer, "seen", [])
    (tmp_path / "photos/inner").mkdir(parents=True)
    for name, colour in {"a": "red", "b": "green", "inner/é": "blue"}.items():
        Image.new("RGB", (30, 20), shapes.COLOURS[colour]).save(tmp_path / f"photos/{name}.png")
    return tmp_path / "photos"


def as_built(listing):
    return {
        row.location.path.rpartition("/")[2]: list(row.captions)
        for row in files.read_file(str(listing), SourceOptions())
    }


@pytest.mark.parametrize("place", ["photos", "elsewhere"])
def test_it_resumes_keeps_every_caption_that_there_is_and_says_who_wrote_the_rest(folder, place):
    (folder / "b.txt").write_text("my own")
    (folder / "broken.png").write_bytes(b"no picture")
    command = ["caption", folder, "--out", out := folder.parent / place / "captions.jsonl"]
    assert shapes.attempt(*command, "--model", "tires").status == 75
    out.write_bytes(b"\xef\xbb\xbf" + out.read_bytes().replace(b"red", b"corrected").replace(b"\n", b"\r\n").rstrip())
    assert "cannot read" in shapes.run(*command, "--model", "maker/namer").err
    shapes.run(*command)
    assert as_built(out) == {"a.png": ["corrected"], "b.png": ["my own"], "é.png": ["blue"]}
    assert [json.loads(x).get("written_by_model") for x in out.read_bytes().splitlines()] == [
        None,
        "tires",
        "maker/namer",
    ]
    assert ColourNamer.seen == ["red", "blue"] and Image.open(f"{out}.png").width > 256


@pytest.mark.parametrize(
    "content", [b'{"file_name": "a.png", "text": "mine"}\n', b"a.png,mine\n", "{}".encode("utf-16")]
)
def test_a_list_of_another_kind_is_left_as_it_is(folder, content):
    (out := folder / "mine.jsonl").write_bytes(content)
    assert "line 1" in shapes.refusal("caption", folder, "--out", out) and out.read_bytes() == content


@pytest.mark.parametrize(
    ("answer", "caption"),
    [
        ("In this image we can see a red fox. In the background there is", "a red fox"),
        (" The image shows a picture of two cats on a", "two cats"),
        ("This is a U.S. flag.", "a U.S. flag"),
        ("a 2.5 inch nail\nUser: more", "a 2.5 inch nail"),
        ("a cat on a mat in a room with a view of the sea and the hills", "a cat on a mat in a room with a view"),
        ("In the picture there are", ""),
    ],
)
def test_a_caption_is_short_and_plain(answer, caption):
    assert captioner.plain(answer) == caption
