"""The settings that a run was trained with: the latest in `config.json`, and any before them in `history.json`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mesh_dalle import storage
from mesh_dalle.config.loading import Overrides, config_from, find_config, parse_config, replace
from mesh_dalle.config.schema import IMPERSONAL, Config
from mesh_dalle.errors import Damaged, UserError
from mesh_dalle.runs import hub
from mesh_dalle.runs.info import model_folder, read_info

CONFIG_FILE, FILE_NAME, VAE_FOLDER = "config.json", "history.json", "vae"


class Period(NamedTuple):
    """Steps that were all trained with one config."""

    first_step: int
    last_step: int
    config: Config


def _parsed(keys: dict[str, Any], path: str) -> Config:
    config = parse_config(keys, path)
    if not hub.holds(path):
        return config
    # A stranger's config must not say where this user's data is read, written or sent.
    return replace(config, {key: IMPERSONAL[key] for key in config.values_of(IMPERSONAL)} | {"trackers": []})


def read_config(folder: str) -> Config:
    return _parsed(storage.read_json(path := storage.join(folder, CONFIG_FILE)), path)


def _earlier(folder: str) -> list[Period]:
    path = storage.join(folder, FILE_NAME)
    entries = storage.read_json(path) if storage.exists(path) else []
    try:
        return [Period(int(x["first_step"]), int(x["last_step"]), _parsed(x["config"], path)) for x in entries]
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def up_to(folder: str, step: int) -> list[Period]:
    """The last is the one that trained `step`."""
    latest, periods = read_config(folder), _earlier(folder)  # in this order, since a trainer may be writing them
    periods.append(Period(periods[-1].last_step + 1 if periods else 1, step, latest))
    *before, last = [period for period in periods if period.first_step <= step] or periods[:1]
    return [*before, last._replace(last_step=step)]


def _write_earlier(folder: str, periods: Sequence[Period]) -> None:
    path = storage.join(folder, FILE_NAME)
    if periods:
        storage.write_json(path, [period._asdict() | {"config": period.config.to_json()} for period in periods])
    else:
        storage.remove(path)


def write(folder: str, config: Config, earlier: Sequence[Period] = ()) -> None:
    storage.write_json(storage.join(folder, CONFIG_FILE), config.to_json())
    _write_earlier(folder, earlier)


def record(folder: str, config: Config, after_step: int) -> None:
    """Just before the first save of the steps that `config` has trained since `after_step`."""
    *earlier, last = up_to(folder, after_step)
    if last.config.settings() != config.settings():
        earlier.append(last)
        _write_earlier(folder, earlier)  # first, so that `up_to` is right about every saved step wherever a kill falls
    write(folder, config, earlier)


def rewind(folder: str, step: int) -> None:
    """Takes back settings whose steps were never saved, or were lost."""
    if step and any(period.last_step >= step for period in _earlier(folder)):
        *earlier, last = up_to(folder, step)
        write(folder, last.config, earlier)


def config_named(given: str | dict[str, Any], changes: Overrides, kind: str = "dalle") -> Config:
    """What `--model` and `train` take: a config's name, path or keys, or a run's folder, wherever that now is.

    `kind` chooses between the two runs in a folder of `mesh-dalle train`.
    """
    is_config = isinstance(given, dict) or ("/" not in given and find_config(given))
    if is_config or not storage.is_folder(folder := model_folder(str(given), kind)):
        return config_from(given, changes)
    if not (info := read_info(folder)):
        raise UserError(f"{given} is a folder, but not a mesh-dalle run. Give a run, a JSON file or a config's name.")
    saved = (re.fullmatch(r"model\.ckpt-(\d+)\.index", name) for name in storage.names(folder))
    config = up_to(folder, max((int(match[1]) for match in saved if match), default=0))[-1].config
    derived = config.keys_at_derived_values if info.derived_keys is None else info.derived_keys
    keys = config.model_dump(mode="json", exclude=set(derived))
    keys["model_path"] = folder
    if info.vae_fingerprint:
        keys |= {"vae_model": storage.join(folder, VAE_FOLDER), "vae_checkpoint_path": None}
    return parse_config(keys, storage.join(folder, CONFIG_FILE), changes)
