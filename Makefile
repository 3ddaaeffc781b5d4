PYTHON ?= python3
BIN := .venv/bin
MODELS := HuggingFaceTB/SmolLM2-135M-Instruct intfloat/e5-small-v2

.PHONY: setup quickstart test test-slow lint

setup: .venv/.ready

# Does all the installing and downloading, so that no other target needs a network.
.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'import sys; from raypipe.hub import fetch_model; [*map(fetch_model, sys.argv[1:])]' $(MODELS)
	touch $@

quickstart: setup
	$(BIN)/raypipe train quickstart

test: setup
	$(BIN)/pytest -m 'not slow'

test-slow: setup
	$(BIN)/pytest -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
