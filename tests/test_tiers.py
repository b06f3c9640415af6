"""No test falls between CI's passes, and each promise has one."""

import ast
import re
from pathlib import Path

import pytest
import tiers

ROOT = Path(__file__).parents[1]
TESTS = {
    f"{file.relative_to(ROOT / 'tests')}::{node.name}": node
    for file in (ROOT / "tests").rglob("test_*.py")
    for node in ast.parse(file.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
}


def test_ci_runs_both_tiers_the_other_stack_and_the_extras():
    lines = re.findall(r"^make .*", (ROOT / ".ci/run").read_text(), re.MULTILINE)
    targets = {"test", "test-slow", "test-browser", "test-tf2.15", "test-old-jax", "test-extras", "test-installs"}
    assert targets <= {word for line in lines for word in line.split()}
    chosen = re.findall(r"pytest \S+ -m (.*)", (ROOT / "Makefile").read_text())
    assert chosen == ['"not slow and not browser"', "slow", "browser"]


def test_every_promise_names_tests_that_ci_runs():
    promises = (ROOT / "docs/guarantees.md").read_text().split("\n## Promises\n")[1].split("\n## ")[0]
    rows = [line for line in promises.splitlines() if line.startswith("| ") and not line.startswith("| Promise |")]
    always_run = {
        node.name
        for node in TESTS.values()
        if not any(re.search(r"mark\.(skip|xfail)", ast.unparse(each)) for each in node.decorator_list)
    }
    assert len(rows) > 50
    for row in rows:
        named = set(re.findall(r"`(test_\w+)`", row))
        assert named and named <= always_run, row


@pytest.mark.parametrize("beginning", tiers.EVERY_CASE + tiers.ONE_CASE)
def test_the_pass_on_the_other_stack_names_tests_that_exist(beginning):
    assert any(name.startswith(beginning) for name in TESTS)
