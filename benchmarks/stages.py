"""What the benchmarks that train for long share: stages that are kept, and the table of their figures."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import commands
from mesh_dalle.runtime.console import say


def stage(folder: Path, name: str, work: Callable[[], dict | None]) -> dict:
    """Kept in a file, so that an interrupted benchmark carries on."""
    file = folder / f"{name}.json"
    if not file.exists():
        say(f"Running {name} in {folder}.")
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(work() or {}))
    return json.loads(file.read_text())


def print_table(columns: dict[str, dict], rows: Sequence[tuple[str, str]]) -> None:
    """A row is a label, and the pattern that formats a column's figures. A column that lacks them stays empty."""

    def cell(pattern: str, figures: dict) -> str:
        try:
            return pattern.format(**figures)
        except KeyError:
            return ""

    commands.print_header("", *columns)
    for label, pattern in rows:
        commands.print_row(label, *(cell(pattern, figures) for figures in columns.values()))
