"""Writes the reference for config keys and for flags, from the code. `make docs` runs it.

A key is described by the comment that ends its line, or else by the one above it. A flag is described by its help.
In both, "(default: ...)" goes into a column of its own.
"""

import argparse
import importlib
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mesh_dalle.cli.main import COMMANDS
from mesh_dalle.cli.options import add_devices
from mesh_dalle.config.common_keys import DatasetConfig
from mesh_dalle.config.schema import DalleConfig, VaeConfig

Row = tuple[str, ...]

NOTICE = "<!-- Written by `make docs`. To change this page, edit {}. -->"
KEYS_OPENING = """# Config keys

This page lists every key of a config. [Training](training.md) shows how to write a config and what to change in it.
Give a key in the config's JSON file, with `--set KEY=VALUE`, or as a keyword of `mesh_dalle.train`."""
COMMANDS_OPENING = """# Commands and flags

This page lists every command of `mesh-dalle`, as `mesh-dalle COMMAND --help` does. Put `--verbose` before any command
to see TensorFlow's and JAX's own logs. `mesh-dalle --version` prints the versions of mesh-dalle and its libraries.
[Exit statuses](guarantees.md#exit-statuses) are the same for all commands."""

TYPES = {"integer": "integer", "number": "number", "string": "text", "boolean": "`true` or `false`"}
BOUNDS = {"minimum": "at least", "ge": "at least", "exclusiveMinimum": "above"}
BOUNDS |= {"maximum": "at most", "le": "at most", "exclusiveMaximum": "below"}


def sentence(text: str) -> str:
    """A first word that the user types, such as `bpe` or `auto`, keeps its case."""
    is_typed = re.match(r"(bpe|auto)\b", text)
    return (text if is_typed else text[:1].upper() + text[1:]).removesuffix(".") + "."


def without_default(text: str) -> tuple[str, str]:
    found = re.search(r" \(default: (.*)\)", text)
    return (text.replace(found[0], ""), found[1]) if found else (text, "")


def table(header: Row, rows: Iterable[Row]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (header, ("---",) * len(header), *rows)]
    return "\n".join(f"| {line} |" for line in lines)


def comment_on(model: type[BaseModel], key: str) -> str:
    owner = next(each for each in model.__mro__ if key in inspect.get_annotations(each))
    lines = inspect.getsource(owner).splitlines()
    number = next(number for number, line in enumerate(lines) if line.startswith(f"    {key}: "))
    above = list(takewhile(lambda line: line.startswith("    # "), reversed(lines[:number])))
    comment = lines[number].partition("  # ")[2] or " ".join(line.removeprefix("    # ") for line in reversed(above))
    if not comment:
        raise ValueError(f"{key} needs a comment that says what it means.")
    return comment


def values_of(schema: dict[str, Any]) -> str:
    """What a JSON schema allows, in words."""
    if schema.get("anyOf") == [{"type": "integer"}, {"type": "string"}]:
        return "integer, or text"
    if "anyOf" in schema:
        return f"{values_of(schema['anyOf'][0])}, or `null`"
    if "$ref" in schema or schema.get("type") == "object":
        return "object"
    if "enum" in schema or "const" in schema:
        return " or ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if schema["type"] == "array":
        return "list of lists" if schema["items"].get("type") == "array" else f"list of {values_of(schema['items'])}"
    bounds = {word: schema[name] for name, word in BOUNDS.items() if schema.get(name, 2**31) != 2**31}
    return ", ".join([TYPES[schema["type"]], *(f"{word} {bound:,g}" for word, bound in bounds.items())])


def key_table(model: type[BaseModel], keys: Iterable[str], prefix: str = "") -> str:
    schemas, rows = model.model_json_schema()["properties"], []
    for key in keys:
        field, (meaning, default) = model.model_fields[key], without_default(comment_on(model, key))
        if field.default_factory and not default:
            raise ValueError(f'The default of {key} follows other keys, so its comment needs "(default: ...)".')
        default = "required" if field.is_required() else default or f"`{json.dumps(field.default)}`"
        rows.append((f"`{prefix}{key}`", values_of(schemas[key]), default, meaning))
    return table(("Key", "Values", "Default", "Meaning"), rows)


def keys_page() -> Iterator[str]:
    shared = [key for key in VaeConfig.model_fields if key in DalleConfig.model_fields and key != "model_type"]
    yield from (KEYS_OPENING, NOTICE.format("the comments in common_keys.py and schema.py, in src/mesh_dalle/config"))
    yield from ("## Both models", key_table(VaeConfig, [key for key in shared if key != "dataset"]))
    yield from ("## The dataset", key_table(DatasetConfig, DatasetConfig.model_fields, "dataset."))
    for title, model in {"The VAE": VaeConfig, "The transformer": DalleConfig}.items():
        yield from (f"## {title}", key_table(model, [key for key in model.model_fields if key not in shared]))


def flag_row(action: argparse.Action) -> Row:
    if not action.help or action.help.startswith("default"):
        raise ValueError(f"{action.option_strings or action.dest} needs a help text that says what it does.")
    value = "|".join(action.choices or ()) or str(action.metavar or action.dest.upper())
    value = {0: "", "?": f"[{value}]", "*": f"{value} ...", "+": f"{value} ..."}.get(action.nargs, value)
    names = [f"{name} {value}".strip() for name in action.option_strings] or [value]
    meaning, default = without_default(action.help % vars(action))
    is_required = action.required and action.nargs != "*"  # versions of Python disagree about those
    return ", ".join(f"`{name}`" for name in names), "required" if is_required else default, sentence(meaning)


def flag_rows(actions: Iterable[argparse.Action]) -> list[Row]:
    skipped = argparse._HelpAction | argparse._SubParsersAction
    return [flag_row(action) for action in actions if not isinstance(action, skipped)]


def flag_tables(parser: argparse.ArgumentParser, left_out: Sequence[Row] = ()) -> Iterator[str]:
    positional, optional, *groups = parser._action_groups
    parts = {"": positional._group_actions + optional._group_actions}
    parts |= {f"**{sentence(x.title)}** {x.description or ''}".strip(): x._group_actions for x in groups}
    for title, actions in parts.items():
        if rows := [row for row in flag_rows(actions) if row not in left_out]:
            yield f"{title}\n\n{table(('Argument', 'Default', 'Meaning'), rows)}".strip()


def command_section(name: str, summary: str, parser: argparse.ArgumentParser, shared: Sequence[Row]) -> Iterator[str]:
    yield from (f"## {name}", sentence(summary), *flag_tables(parser, shared))
    if taken := [re.findall(r"--[\w-]+", row[0])[0] for row in flag_rows(parser._actions) if row in shared]:
        yield f"It also takes these [flags for devices](#flags-for-devices): {', '.join(f'`{x}`' for x in taken)}."
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for choice in action._choices_actions:
                yield from command_section(f"{name} {choice.dest}", choice.help, action.choices[choice.dest], shared)


def commands_page() -> Iterator[str]:
    add_devices(devices := argparse.ArgumentParser())
    yield from (COMMANDS_OPENING, NOTICE.format("the flags' help texts in src/mesh_dalle"))
    yield table(("Command", "What it does"), [(f"[`{x}`](#{x})", sentence(summary)) for x, summary in COMMANDS.items()])
    for name, summary in COMMANDS.items():
        parser = argparse.ArgumentParser()
        importlib.import_module(f"mesh_dalle.cli.{name.replace('-', '_')}").add_arguments(parser)
        yield from command_section(name, summary, parser, flag_rows(devices._actions))
    yield from ("## Flags for devices", "The commands that run a model share these flags.", *flag_tables(devices))


def pages() -> dict[str, str]:
    return {"configuration.md": "\n\n".join(keys_page()) + "\n", "commands.md": "\n\n".join(commands_page()) + "\n"}


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, "utf-8")
