# Each target sets up all that it needs, in .venv. Python 3.12 and later get current TensorFlow and JAX.
PYTHON_VERSION ?= 3.12
VENV ?= .venv
EXTRAS_PYTHON ?= 3.11
EXTRAS := .tools/extras-$(EXTRAS_PYTHON)
UV := $(shell command -v uv || echo .tools/bin/uv)
BIN := $(VENV)/bin
# uv finds or fetches a Python, but sees only the one that pyenv has made current.
python = $(firstword $(wildcard $(shell pyenv root 2>/dev/null)/versions/$(1).*/bin/python) $(1))
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(VENV) --constraint constraints.txt --editable
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive
IN_PARALLEL := -n 2 --dist worksteal
# The tests start hundreds of processes, and each would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest test-slow test-browser test-tf2.15 test-old-jax test-extras test-installs test-libtpu bench docs install constraints

demo: $(VENV)/installed
	$(BIN)/mesh-dalle demo

test: lint pytest

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(VENV)/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow and not browser"

# Kills, several hosts, bucket faults, fresh processes, and the further cases of the costliest tests.
test-slow: $(VENV)/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m slow

# Debian's Chromium. Elsewhere, put a `chromium` on the PATH first.
test-browser: $(VENV)/installed-dev
	command -v chromium || { $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq chromium; }
	$(BIN)/pytest $(IN_PARALLEL) -m browser

test-tf2.15:
	$(MAKE) .tools/tf2.15/installed-dev PYTHON_VERSION=3.11 VENV=.tools/tf2.15
	.tools/tf2.15/bin/pytest $(IN_PARALLEL) $(if $(ALL),-m "not browser",--stack-only)

# The oldest that pyproject.toml accepts, ahead of the environment's own.
test-old-jax: $(VENV)/installed-dev
	$(UV) pip install --quiet --compile-bytecode --python $(VENV) --no-deps --target .tools/old-jax jax==0.11.2 jaxlib==0.11.2 scipy
	PYTHONPATH=$(CURDIR)/.tools/old-jax $(BIN)/pytest $(IN_PARALLEL) tests/engines/xla -m "not slow"

# Beam, img2dataset, the trackers, PyTorch, pretrained models from the Hugging Face Hub, and the libraries of their makers.
test-extras:
	$(MAKE) $(EXTRAS)/installed-extras .tools/img2dataset/installed PYTHON_VERSION=$(EXTRAS_PYTHON) VENV=$(EXTRAS)
	$(EXTRAS)/bin/pytest tests/extras

test-installs: | $(UV)
	tests/check_installs.sh $(UV) $(call python,3.10) $(call python,3.13)

# Outside CI. First: .venv/bin/pip install 'jax[tpu]'
test-libtpu: $(VENV)/installed-dev
	$(BIN)/pytest tests/planning/with_libtpu.py

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.speed

# The reference for config keys and flags.
docs: $(VENV)/installed
	$(BIN)/python docs/generate.py

install: $(VENV)/installed

constraints: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.10 --extra tpu --extra serve --extra dev --no-header --no-annotate pyproject.toml -o constraints.txt

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv || curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=.tools/bin sh

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --seed --python $(call python,$(PYTHON_VERSION)) $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(INSTALL) '.[serve]'
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(INSTALL) '.[tpu,serve,dev]'
	touch $@

$(VENV)/installed-extras: $(VENV)/installed-dev tests/extras/requirements.txt
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(INSTALL) '.[caption,quality,wandb,mlflow]' --requirement tests/extras/requirements.txt
	$(UV) pip install --quiet --python $(VENV) --no-deps timm==1.0.32  # its torchvision would replace that torch
	$(UV) pip install --quiet --compile-bytecode --python $(VENV) --editable '.[beam]' apache-beam==2.78.0  # it needs older pins
	touch $@

.tools/img2dataset/installed: | $(UV)
	$(UV) venv --quiet --clear --python $(call python,3.11) .tools/img2dataset
	$(UV) pip install --quiet --compile-bytecode --python .tools/img2dataset img2dataset==1.47.0
	touch $@
