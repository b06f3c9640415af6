"""Finds a config, applies `--set`, and explains what is wrong with it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from mesh_dalle.config import bundle
from mesh_dalle.config.common_keys import DatasetConfig
from mesh_dalle.config.extent import Spelt
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.config.schema import Config, DalleConfig, VaeConfig
from mesh_dalle.config.validation import explain, plain
from mesh_dalle.config.vocabularies import MOST_UNFACTORED
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.console import warn

MAX_BYTES = 2**20
_OTHER_SPELLINGS = {"use_bf16": "bf_16", "input_channels": "n_channels"}
_MEANINGLESS_IN_A_VAE = ("dim", "hidden_dim", "num_layers")
_KINDS: dict[str, type[Config]] = {"vae": VaeConfig, "dalle": DalleConfig}
_warned: set[str] = set()

C = TypeVar("C", bound=Config)


class Overrides(dict[str, Any]):
    """Values for dotted keys, and how the user gave them, so that an error blames that and not the config."""

    given_as = "--set "


class Keywords(Overrides):
    given_as = "the argument "

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Keywords":
        """A dict for `dataset` changes only the keys that it has."""
        keys = {_OTHER_SPELLINGS.get(key, key): plain(value) for key, value in settings.items()}
        inner = keys.pop("dataset") if isinstance(keys.get("dataset"), dict) else {}
        return cls(keys | {f"dataset.{key}": value for key, value in inner.items()})


def find_config(name_or_path: str) -> Path | None:
    if "://" in name_or_path or ("/" in name_or_path and Path(name_or_path).expanduser().is_dir()):
        return None  # even if a config of that name lies beside the folder
    places = [Path(name_or_path).expanduser()]
    for folder in (Path("configs"), bundle.CONFIGS):
        places += [folder / f"{name_or_path}.json", folder / name_or_path]
    return next((place for place in places if place.is_file()), None)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in pairs:
        if key in keys and keys[key] != value:
            raise ValueError(f"{key} is given twice, with different values")
        keys[key] = value
    return keys


def keys_in(content: bytes, path: str) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes, so it is not a config.")
    try:
        keys = json.loads(content, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()[:80]
        raise UserError(
            f"{path}, line {error.lineno}, is not valid JSON ({error.msg}): {line}\n"
            "JSON has straight double quotes, no comments and no comma before a closing bracket. Write paths with /."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}.") from error
    if not isinstance(keys, dict):
        raise UserError(f"{path} must hold one JSON object, in braces.")
    return _respelt(keys, path)


def _respelt(keys: dict[str, Any], source: str) -> dict[str, Any]:
    for spelling, key in _OTHER_SPELLINGS.items():
        if spelling in keys and key in keys and keys[key] != keys[spelling]:
            raise UserError(f"{source}: {spelling} is another spelling of {key}, and they disagree. Keep one.")
    return {_OTHER_SPELLINGS.get(key, key): value for key, value in keys.items()}


def parse_overrides(overrides: Sequence[str]) -> Overrides:
    changes = Overrides()
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set {override}: write it as KEY=VALUE, such as --set dataset.image_size=64.")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        changes[_OTHER_SPELLINGS.get(key.strip(), key.strip())] = value
    return changes


def changed(keys: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    keys = dict(keys)
    for key, value in changes.items():
        group, dot, rest = key.partition(".")
        inner = keys.get(group, {})
        if dot and not isinstance(inner, dict):
            raise UserError(f"Cannot set {key}: {group} does not hold other keys.")
        keys[group] = changed(inner, {rest: value}) if dot else value
    return keys


def _key_of(problem: Mapping[str, Any]) -> str:
    return ".".join(str(part) for part in problem["loc"])


def _blamed(problems: Sequence[tuple[str, str]], source: str, changes: Mapping[str, Any]) -> UserError:
    """`problems` are pairs of a dotted key, or "" for one between keys, and its explanation."""
    typed = changes if isinstance(changes, Overrides) else Overrides()
    places: dict[str, list[str]] = {}
    for key, explanation in problems:
        if not key:
            named = [name for name in typed if name.rpartition(".")[2] in explanation]
            place = " with ".join([source, *(typed.given_as + name for name in named)])
        else:
            related = (name for name in typed if f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}."))
            place = next((typed.given_as + name for name in related), source)
        places.setdefault(place, []).append(explanation)
    return UserError("\n".join("\n  ".join([f"in {place}:", *lines]) for place, lines in places.items()))


def _validate(kind: type[C], keys: Mapping[str, Any], source: str, changes: Mapping[str, Any]) -> C:
    try:
        return kind.model_validate(keys)  # type: ignore[return-value]
    except ValidationError as error:
        problems = [problem for problem in error.errors() if problem["type"] != "default_factory_not_called"]
        known = [*kind.model_fields, *(f"dataset.{name}" for name in DatasetConfig.model_fields)]
        raise _blamed([(_key_of(p), explain(_key_of(p), p, known)) for p in problems], source, changes) from None


def parse_config(keys: Mapping[str, Any], source: str, changes: Mapping[str, Any] = {}) -> Config:
    keys = changed(keys, changes)
    model_type = keys.get("model_type", "dalle" if {"n_embd", "n_layers", "vae_model"} & keys.keys() else "vae")
    if model_type not in tuple(_KINDS):
        problem = f'model_type must be "vae" or "dalle", not {json.dumps(model_type, default=repr)}.'
        raise _blamed([("model_type", problem)], source, changes)
    ignored = [key for key in _MEANINGLESS_IN_A_VAE if key in keys and model_type == "vae"]
    if ignored and source not in _warned:
        _warned.add(source)
        warn(f"{source}: ignoring {', '.join(ignored)}; convblocks sets the size of a VAE.")
    kept = {key: value for key, value in keys.items() if key not in ignored}
    config = _validate(_KINDS[model_type], kept, source, changes)
    choose_mesh(config, None)
    return config


def config_from(given: str | dict[str, Any], changes: Overrides) -> Config:
    """`given` is a config's name, its path, or its keys."""
    if isinstance(given, dict):
        return parse_config(_respelt(given, "the config"), "the config", changes)
    path = find_config(given)
    if path is None:
        shipped = ", ".join(sorted(file.stem for file in bundle.CONFIGS.glob("*.json")))
        raise UserError(f"No config {given!r}. Give a local JSON file, a name in configs/, or one of {shipped}.")
    with path.open("rb") as file:
        return parse_config(keys_in(file.read(MAX_BYTES + 1), str(path)), given, changes)


def load_config(name_or_path: str, overrides: Sequence[str] = ()) -> Config:
    return config_from(name_or_path, parse_overrides(overrides))


def replace(config: C, changes: Mapping[str, Any]) -> C:
    """A checked copy with other values for some dotted keys."""
    return _validate(type(config), changed(config.to_json(), changes), "the config", changes)


def fill(config: C, facts: Mapping[str, Any], origin: str) -> C:
    """Sets the sizes that were left at 0 to what `origin` says, and refuses typed ones that disagree with it."""
    typed = config.flat()
    for key, fact in facts.items():
        if typed[key] not in (0, fact):
            raise UserError(f"{key} is {typed[key]} in the config, but {fact} in {origin}. Remove it, or correct it.")
    return replace(config, facts)


def fit_to_dataset(config: VaeConfig, image_size: Spelt, transparent: bool) -> VaeConfig:
    """Sets the keys that were left to the dataset."""
    channels = 4 if transparent and "n_channels" not in config.model_fields_set else config.n_channels
    return replace(config, {"dataset.image_size": config.dataset.image_size or image_size, "n_channels": channels})


def resized_for(config: DalleConfig, vae: VaeConfig) -> VaeConfig:
    """A VAE is all convolutions, so a model that is fine-tuned may use it on larger images than it was trained on."""
    if config.init_from and config.dataset.image_size and config.dataset.size.covers(vae.dataset.size):
        return replace(vae, {"dataset.image_size": config.dataset.image_size})
    return vae


def fit_to_vae(config: DalleConfig, vae: VaeConfig) -> DalleConfig:
    facts = {
        "image_vocab_size": vae.num_tokens,
        "image_grid": vae.image_grid,
        "dataset.image_size": vae.dataset.image_size,
    }
    known = {key: fact for key, fact in facts.items() if fact}
    follows = {"n_channels": vae.n_channels, "factor_tokens": config.factor_tokens or vae.num_tokens > MOST_UNFACTORED}
    return replace(fill(config, known, f"the VAE ({config.vae_model})"), follows)


def vae_config_of(config: DalleConfig) -> VaeConfig | None:
    """The config that `vae_model` names; None if it is not a config, and so stands for a run's folder."""
    if find_config(config.vae_model) is None:
        return None
    vae = load_config(config.vae_model)
    if not isinstance(vae, VaeConfig):
        raise UserError(f"vae_model: {config.vae_model} is a DALL-E config. Name a VAE's config or run folder.")
    return vae
