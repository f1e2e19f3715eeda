PYTHON ?= python3
CASES ?= ../shared/data
BIN := .venv/bin

.PHONY: install demo test test-torch lint format protos lock bench conformance

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Trimtab needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	@touch $@

demo: install
	@$(BIN)/trimtab demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/generate_protos.py --check

format: install
	$(BIN)/ruff check --fix --quiet --exit-zero
	$(BIN)/ruff format

protos: install
	$(BIN)/python tools/generate_protos.py

# Needs uv. Keeps the pinned versions that still fit pyproject.toml.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

conformance: install
	$(BIN)/python -m conformance $(CASES)
