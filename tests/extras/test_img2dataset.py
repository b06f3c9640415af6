"""The advice for a list of URLs, followed with img2dataset itself and a server on loopback."""

import json
import os
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from dataset_fixtures import build, built, examples, follow, write, write_images, write_parquet

from mesh_dalle.datasets.build import images

PROGRAM = Path(__file__).parents[2] / ".tools/img2dataset/bin/img2dataset"
OFFLINE = {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled", "no_proxy": "127.0.0.1"}
LOSSLESS = ("--encode_format", "png", "--encode_quality", "1")  # so that a picture's colour still spells its number


@pytest.fixture
def rows(tmp_path):
    write_images(tmp_path / "site", "0.png", "1.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield [{"URL": f"http://127.0.0.1:{site.server_port}/{n}.png", "TEXT": f"number {n}"} for n in range(3)]
        site.shutdown()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("my urls.tsv", ()),
        ("urls.parquet", ("--output_format", "parquet")),
        ("urls.jsonl", ("--output_format", "files")),
    ],
)
def test_the_advised_download_keeps_captions_and_adds_no_border(rows, tmp_path, capsys, name, changes):
    listing = tmp_path / name
    if name.endswith(".parquet"):
        write_parquet(listing, rows)
    else:
        write(listing, "".join(f"{json.dumps(x)}\n" if "json" in name else f"{x['TEXT']}\t{x['URL']}\n" for x in rows))
    assert build(listing, tmp_path / "out") == 2
    said = capsys.readouterr().err
    if name.endswith(".tsv"):
        assert "add a first line of the names caption url, with tabs between" in said
        write(listing, f"caption\turl\n{listing.read_text()}")
    words = follow(said)
    subprocess.run([PROGRAM, *words, *LOSSLESS, *changes], env=os.environ | OFFLINE, check=True, capture_output=True)
    assert built(words[-1], tmp_path / "out", "--fit", "pad", "--background", "black") == {
        0: ["number 0"],
        1: ["number 1"],
    }
    assert "not read" not in capsys.readouterr().err
    corners = [images.fitted(example["image"][0], 8)[0, 0].tolist() for example in examples(tmp_path / "out")]
    assert corners == [[0, 0, 0]] * 2  # our padding, and not img2dataset's white
