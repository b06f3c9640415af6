import json
import shutil

import shapes

from mesh_dalle.config import bundle


def test_the_real_model_names_what_it_sees(tmp_path):
    named = {"1f34e": "apple", "1f355": "pizza"}
    for code in named:
        shutil.copy(bundle.EMOJI_CAPTIONS.parent / f"images/{code}.png", tmp_path)
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    shapes.run("caption", tmp_path, "--out", tmp_path / "captions.jsonl", "--model", model)
    for row, word in zip(
        map(json.loads, (tmp_path / "captions.jsonl").read_text().splitlines()), named.values(), strict=True
    ):
        assert word in row["caption"] and "picture" not in row["caption"] and row["written_by_model"] == model
    (tmp_path / "captions.jsonl").unlink()
    assert "Cannot caption" in shapes.refusal("caption", tmp_path, "--out", tmp_path / "new.jsonl", "--model", tmp_path)
