"""A transformer with and without a text encoder, on model-written wordings: python -m benchmarks.paraphrases DIR"""

import argparse
import json
from pathlib import Path

from benchmarks import commands, emoji
from mesh_dalle.config import bundle

SPLITS = json.loads(Path(__file__).with_suffix(".json").read_text())
ENCODER, DRAWS = "google/flan-t5-small", 4
# Chosen on the tuning split. With true image tokens to go by, a model reads the caption for only its first few codes.
RECIPE = {"token_noise": 0.9, "caption_noise": 0.8, "train_steps": 2200}


def train(out: Path, name: str, dataset: Path, **keys: object) -> Path:
    places = {"dataset.train_path": dataset, "model_path": out / name, "vae_model": out / "vae"}
    commands.run("train-dalle", "--model", "dalle_demo", settings=emoji.PLAIN_DALLE | RECIPE | places | keys)
    return out / name


def main(out: Path) -> None:
    vae = {"dataset.train_path": commands.build_emoji(out / "dataset"), "model_path": out / "vae", "train_steps": 1800}
    commands.run("train-vae", "--model", "vae_demo", settings=emoji.PLAIN_VAE | vae)
    if not (dataset := out / "dataset-t5").exists():
        options = ["--image-size", 32, "--eval-fraction", 0, "--tokenizer", ENCODER]
        commands.run("build-dataset", bundle.EMOJI_CAPTIONS, "--out", dataset, *options)
    runs = {"none": train(out, "dalle-plain", out / "dataset")}
    runs[ENCODER] = train(out, "dalle-t5", dataset, text_encoder=ENCODER)
    prompts = {"Captions": {caption: caption for caption in SPLITS["reported"]}}
    prompts |= {f"Paraphrases, {split}": texts for split, texts in SPLITS.items()}
    commands.print_header("Text encoder", *prompts)
    for name, folder in runs.items():
        model = emoji.load(folder)
        shares = (emoji.drawn_right(model, [*x.values()] * DRAWS, [*x] * DRAWS, guidance=3) for x in prompts.values())
        commands.print_row(name, *(f"{share:.0%}" for share in shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="DIR", help="it carries on from what is there")
    main(parser.parse_args().out.absolute())
