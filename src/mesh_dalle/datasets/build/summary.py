"""What a build says at its end: the counts that need attention, and only advice that can be followed."""

from itertools import islice

from mesh_dalle import storage
from mesh_dalle.datasets.build import skips
from mesh_dalle.datasets.build.checks import MAX_CAPTION_LENGTH
from mesh_dalle.datasets.build.workspace import SKIPPED_FILE
from mesh_dalle.datasets.manifest import Manifest
from mesh_dalle.runtime.console import say, warn

_MOST_SKIPPED_READ = 100_000
# By their keys in the manifest: what is counted, and what to do about it.
_NOTES = {
    "rows_merged": ("Rows whose picture it already had, and which only added their captions", ""),
    "near_copies": ("Pictures that have a near copy", " Each is on the same side of the split as its copies."),
    "blank": ("Blank pictures", " inspect shows them."),
    "enlarged": ("Pictures that were enlarged", ""),
    "much_cropped": ("Pictures that lost over a quarter to cropping", " --fit pad keeps them whole{again}."),
}
_WARNINGS = {
    "moved_to_eval": ("Training pictures of a merged dataset that are now held out, with their copies", ""),
    "eval_rows_pooled": (
        "Rows named for validation or test that are pooled, since none is named for training",
        " --keep-splits holds them out{again}.",
    ),
    "captions_cut": (f"Captions that were cut to {MAX_CAPTION_LENGTH:,} characters", ""),
    "captions_with_control_characters": ("Captions that had control characters, which were taken out", ""),
    "captions_with_unknown_characters": (
        "Captions with characters that the tokenizer has no id for",
        " It loses {unknown_characters}. --tokenizer bpe loses none{again}.",
    ),
}


def show(manifest: Manifest, out: str) -> None:
    counts, size = manifest.build, manifest.size
    train, held_out = manifest.records("train"), manifest.records("eval")
    # --overwrite would lose what was appended, or the split of an earlier release's dataset.
    again = ", with --overwrite" if manifest.has_identities and "appended" not in counts else ", in another --out"
    say(f"{out} holds {train:,} training and {held_out:,} eval images of {size}, from {counts['rows']:,} rows.")
    for tell, table in ((say, _NOTES), (warn, _WARNINGS)):
        for key, (what, advice) in table.items():
            if counts.get(key) and (
                key != "eval_rows_pooled" or ("options" in counts and counts[key] < counts["rows"])
            ):
                tell(f"{what}: {counts[key]:,}.{advice.format(again=again, **counts)}")
    if manifest.tokenizer is None:
        say("It has no captions, so it can train a VAE only.")
    else:
        say(f"Its tokenizer is {manifest.tokenizer.name}, with {manifest.tokenizer.vocab_size:,} ids.")
        if counts["images_without_caption"]:
            warn(f"Images from a source without captions: {counts['images_without_caption']:,}.")
    if skipped := counts["rows_skipped"]:
        listed = ", ".join(f"{count:,} {reason}" for reason, count in counts["skipped_by_reason"].items())
        found = skips.examples(islice(skips.read(out), skipped)) if skipped <= _MOST_SKIPPED_READ else []
        warn("\n".join([f"Rows skipped: {skipped:,} ({listed}). See {storage.join(out, SKIPPED_FILE)}.", *found]))
    if "damaged archive" in counts["skipped_by_reason"]:
        warn("A damaged archive counts as one row, however many samples lay after the damage.")
    if counts.get("merged_train") and counts["recipe"]["eval_fraction"] and counts["merged_train"] == train:
        warn(f"The merged pictures keep their sides. --no-keep-splits draws --eval-fraction from them{again}.")
    elif not held_out and counts["recipe"]["eval_fraction"]:
        warn(f"No image fell in the eval split. A larger --eval-fraction holds some out{again}.")
    elif not held_out and counts.get("options", {}).get("keep_splits"):
        warn("No row is marked for validation or test, by a split column or by its folder or file name.")
