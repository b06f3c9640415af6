"""The dataset that is already in --out: whether a build may replace it, and what an append takes from it."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from mesh_dalle import storage
from mesh_dalle.config.options import flag_of
from mesh_dalle.datasets import tokenizer
from mesh_dalle.datasets.build.images import WHITE, parse_colour
from mesh_dalle.datasets.build.settings import RunOptions, Settings, Source
from mesh_dalle.datasets.build.sources.rows import Piece
from mesh_dalle.datasets.build.sources.survey import some_of
from mesh_dalle.datasets.build.workspace import Workspace
from mesh_dalle.datasets.manifest import Manifest, Shard, read_manifest
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.console import agrees, say

_DIGESTS = ("content", "marks", "named_tokenizer")  # the keys of a recipe that are not settings


def _appended(found: Manifest | None) -> list[str]:
    notes = found.build.get("appended", []) if found else []
    return list(dict.fromkeys(source for note in notes for source in (*note["sources"], *note["eval_sources"])))


def _built_with(key: str, value: object) -> str:
    if value is False:
        return "with --no-keep-splits" if key == "keep_splits" else f"without {flag_of(key)}"
    return f"with {flag_of(key)}" if value is True else f"with {flag_of(key)} {value}"


def _difference(earlier: Mapping[str, Any], recipe: Mapping[str, Any]) -> str | None:
    """Earlier releases' recipes lack some keys, and have the tokenizer's fingerprint after a colon in `content`."""
    for key, value in recipe.items():
        own = earlier.get(key, getattr(Settings, key) if earlier and key in ("resample", "transparent") else value)
        if key in _DIGESTS and str(own).partition(":")[0] != str(value):
            return "from other sources, or they have changed since"
        if key not in _DIGESTS and own != value and (key, value) != ("eval_fraction", None):
            return _built_with(key, own)
    return None


def check(workspace: Workspace, recipe: Mapping[str, Any]) -> None:
    """Refuses to build over work whose recipe differs in any of these keys."""
    out, found = workspace.folder, workspace.found
    if not (how := _difference(found.build["recipe"] if found else workspace.begun(), recipe)):
        return
    if found is None:
        raise UserError(f"{out} holds an unfinished dataset, begun {how}. Choose another --out, or pass --overwrite.")
    adding = "To add what is new in them, pass --append. " if how.startswith("from") else ""
    replacing = "" if _appended(found) or not found.has_identities else ", or pass --overwrite"
    raise UserError(f"{out} holds a dataset built {how}. {adding}To build afresh, choose another --out{replacing}.")


def is_built(workspace: Workspace, recipe: Mapping[str, Any]) -> bool:
    """Whether this very dataset is here, whole."""
    out, found = workspace.folder, workspace.found
    if found is None or _difference(found.build["recipe"], recipe):
        return False

    def is_there(shard: Shard) -> bool:
        return storage.size_if_there(storage.join(out, shard.file)) == shard.bytes

    has_tokenizer = found.tokenizer is None or storage.exists(storage.join(out, tokenizer.FILE_NAME))
    if has_tokenizer and all(storage.concurrently(is_there, found.all_shards)):
        return True
    if _appended(found) or not found.has_identities:
        then = f"and then append {', '.join(_appended(found))} again" if _appended(found) else "for a new eval split"
        raise UserError(f"Some of {out} is missing or cut short. Copy it again, or pass --overwrite {then}.")
    return False


def ask_before_dropping(workspace: Workspace, given: Sequence[Source], run: RunOptions) -> None:
    named, found = {name for source in given for name in (source.as_given, source.path)}, workspace.found
    held = [*found.build["sources"], *found.build.get("eval_sources", []), *_appended(found)] if found else []
    dropped = [name for name in dict.fromkeys(held) if not {name, storage.absolute(name)} & named]
    question = f"{workspace.folder} holds {some_of(dropped)}, which this command does not name. Drop that?"
    if dropped and not run.yes and not agrees(question):
        raise UserError(f"{workspace.folder} is left as it was. Name every source to build it again.")


def settings_of(out: str, found: Manifest, chosen: Mapping[str, Any]) -> Settings:
    """`chosen` holds the settings that the user gave, which must be the dataset's own."""
    own = {field.name: found.build["recipe"].get(field.name, field.default) for field in fields(Settings)}
    for key in (key for key in chosen if chosen[key] != own[key]):
        raise UserError(
            f"{out} was built {_built_with(key, own[key])}, and --append keeps to that. Leave {flag_of(key)} out."
        )
    return Settings(**own)


def remembered(found: Manifest, given: Sequence[Source], options: Mapping[str, Any]) -> dict[str, Any]:
    """The first build's other options, where `options` has none. Two of them hold for its own sources alone."""
    own = {key: value for key, value in found.build.get("options", {}).items() if key not in options}
    if not {source.as_given for source in given} <= {*found.build["sources"], *found.build.get("eval_sources", [])}:
        own = {key: value for key, value in own.items() if key != "image_root" and (key, value) != ("max_skipped", 1)}
    if options.get("caption_template") or options.get("caption_columns"):
        own.pop("no_captions", None)
    if own:
        say(f"As in the first build: {', '.join(f'{key}={value!r}' for key, value in own.items())}.")
    return own


def extended(earlier: Mapping[str, Any], counts: Mapping[str, Any], note: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest's `build`, after an append."""
    about = {**earlier, "appended": [*earlier.get("appended", []), note]}
    for key, value in counts.items():
        if isinstance(value, dict):
            about[key] = dict(Counter(earlier[key]) + Counter(value))
        else:
            about[key] = earlier[key] + value if key in earlier else value
    return about


def can_identify(pieces: Sequence[Piece], old: Manifest | None, settings: Settings) -> bool:
    """Records without identities must be compared as they are stored, unless that is their central square on white."""
    merged = ((root, read_manifest(root)) for root in sorted({piece.root for piece in pieces if piece.kind == "shard"}))
    recipes = {root: found.build["recipe"] for root, found in merged if found and not found.has_identities}
    looks = {root: (recipe["fit"], parse_colour(recipe["background"])) for root, recipe in recipes.items()}
    by_source = old.has_identities if old else set(looks.values()) <= {("crop", WHITE)}
    wanted = ("crop", WHITE) if by_source else (settings.fit, parse_colour(settings.background))
    for root in (root for root, look in looks.items() if look != wanted):
        raise UserError(
            f"{root} is of an earlier release, so its pictures can be compared only with others that are prepared "
            f"alike. Give its own sources in its place or, for a new dataset, pass --fit {recipes[root]['fit']} "
            f"--background {shlex.quote(recipes[root]['background'])}."
        )
    return by_source
