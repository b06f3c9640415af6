"""`mesh-dalle inspect`."""

import argparse
import json
import os
from typing import Any

from mesh_dalle import storage
from mesh_dalle.config.extent import Extent
from mesh_dalle.runtime.console import say, warn

_SHARES = {"min": 0.0, "median": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}
_NAMED, _LINES_FOR_A_SUSPECT = 5, 250


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="a folder that build-dataset wrote")
    parser.add_argument(
        "--sheet",
        metavar="FILE",
        help="where to write the contact sheet, a PNG, with that of the suspects beside it (default: in DIR)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> None:
    from mesh_dalle.datasets import sheets
    from mesh_dalle.datasets.build.workspace import JOB_FILE, SHEET_FILE, SUSPECTS_FILE
    from mesh_dalle.datasets.inspection import inspect_dataset

    folder = storage.absolute(args.dataset)
    if storage.exists(storage.join(folder, JOB_FILE)):
        folder = storage.read_json(storage.join(folder, JOB_FILE))["dataset"] or storage.join(folder, "dataset")
    found = inspect_dataset(folder)
    manifest = found.manifest
    picture = sheets.contact_sheet(found.pictures, found.captions, columns=8)
    sheet = sheets.save_if_possible(picture, args.sheet or storage.join(folder, SHEET_FILE))
    if found.suspects:
        pictures, captions = zip(*found.suspects, strict=True)
        path = (
            f"{os.path.splitext(args.sheet)[0]}-{SUSPECTS_FILE}" if args.sheet else storage.join(folder, SUSPECTS_FILE)
        )
        found.audit["sheet"] = sheets.save_if_possible(
            sheets.contact_sheet(pictures, captions, 8, _LINES_FOR_A_SUSPECT), path
        )
    lengths = {name: found.length_at(share) for name, share in _SHARES.items()} if found.caption_lengths else None
    report = {
        "records": {split: manifest.records(split) for split in manifest.shards},
        "shards": {split: len(shards) for split, shards in manifest.shards.items()},
        "bytes": sum(shard.bytes for shard in manifest.all_shards),
        "image_size": manifest.image_size,
        "transparent": manifest.transparent,
        "tokenizer": manifest.tokenizer.model_dump() if manifest.tokenizer else None,
        "captions": found.caption_lengths.total(),
        "caption_tokens": lengths,
        "rows_skipped": manifest.build.get("rows_skipped", 0),
        "contact_sheet": sheet,
        "audit": {"sheet": None} | found.audit,
    }
    print(json.dumps(report) if args.json else _as_text(report))
    say("Every record is intact." + (f" Wrote {sheet}: check that the captions fit the pictures." if sheet else ""))
    if advice := found.audit["advice"]:
        warn("\n  ".join(["some pictures need a look.", *advice.values()]))
    if blank := found.audit["blank_images"]:
        say("\n  ".join(["The first blank pictures are these, and --json lists more:", *blank[:_NAMED]]))
    if suspects := found.audit.get("sheet"):
        say(f"Wrote {suspects}, which shows the suspects with all their captions.")


def _as_text(report: dict[str, Any]) -> str:
    size, tokenizer, lengths = Extent.of(report["image_size"]), report["tokenizer"], report["caption_tokens"]
    lines = {
        split: f"{count:,} records, {report['shards'][split]:,} shard(s)" for split, count in report["records"].items()
    }
    lines["images"] = f"{size}, {'transparent, ' * report['transparent']}{report['bytes'] / 1e6:,.1f} MB"
    lines["captions"] = f"{report['captions']:,}"
    if tokenizer and lengths:
        lines["tokenizer"] = f"{tokenizer['name']}, {tokenizer['vocab_size']:,} ids"
        lines["tokens a caption"] = ", ".join(f"{name} {length}" for name, length in lengths.items())
    audit = report["audit"]
    if tokenizer:
        lines["captions an image"] = ", ".join(f"{n} ({count:,})" for n, count in audit["captions_per_image"].items())
        commonest = audit["commonest_captions"][:_NAMED]
        lines["commonest"] = ", ".join(f"{each['caption'][:40]!r} ({each['images']:,})" for each in commonest)
    lines |= {
        key.replace("_", " "): f"{audit[key]:,}"
        for key in ("near_copies", "blank", "enlarged")
        if audit[key] is not None
    }
    if audit["share_cropped"] is not None:
        lines["cropped away"] = f"{audit['share_cropped']:.0%} of a picture, on average"
    lines["rows skipped"] = f"{report['rows_skipped']:,}"
    return "\n".join(f"{label:<19}{value}" for label, value in lines.items())
