"""How often `caption` names what a picture shows: python -m benchmarks.captions DIR. It needs the `caption` extra."""

import argparse
import json
import re
import shutil
import time
from pathlib import Path

from benchmarks import commands, drawings
from mesh_dalle.cli.caption import MODEL

COUNT = 50
GROUPS = ("Animals & Nature", "Food & Drink", "Travel & Places", "Objects")


def main(out: Path, model: str, first: int) -> None:
    """On emoji whose name is one word, under file names that do not give it away."""
    named = [(name, file) for group in GROUPS for name, file in drawings.twemoji(group) if name.isalpha()]
    chosen = named[first :: len(named) // COUNT][:COUNT]
    out.mkdir(parents=True)
    for number, (_, file) in enumerate(chosen):
        shutil.copy(file, out / f"{number:02}.png")
    started = time.monotonic()
    commands.run("caption", out, "--out", out / "captions.jsonl", "--model", model)
    seconds, right = time.monotonic() - started, 0
    for row in map(json.loads, (out / "captions.jsonl").read_bytes().splitlines()):
        name = chosen[int(Path(row["image_path"]).stem)][0]
        right += (is_named := bool(re.search(rf"\b{name.removesuffix('s')}(e?s)?\b", row["caption"], re.IGNORECASE)))
        commands.print_row(name, row["caption"], "yes" if is_named else "no")
    print(f"{right} of {COUNT} captions name their picture. They took {seconds:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="DIR", help="a new folder")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--first", type=int, default=0, help="1 takes other pictures, for tuning")
    args = parser.parse_args()
    main(args.out, args.model, args.first)
