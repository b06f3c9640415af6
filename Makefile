# `make demo`, `make test` and `make bench` each set up all that they need, in .venv.
PYTHON_VERSION ?= 3.11
UV := $(shell command -v uv || echo .tools/bin/uv)
BIN := .venv/bin

.PHONY: demo test bench install constraints

demo: .venv/installed
	$(BIN)/mesh-dalle demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed

install: .venv/installed

constraints: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.10 --all-extras --no-header --no-annotate pyproject.toml -o constraints.txt

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv || curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=.tools/bin sh

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --python $(PYTHON_VERSION) .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt --editable '.[tpu,dev]'
	touch $@
