PYTHON ?= python3
BIN := .venv/bin

.PHONY: accuracy bench demo paper test lint

demo: .venv/.installed
	$(BIN)/sdefit demo

paper: .venv/.installed
	$(BIN)/python benchmarks/paper

accuracy: .venv/.installed
	$(BIN)/python benchmarks/accuracy.py $(ARGS)

bench: .venv/.installed-bench
	$(BIN)/python benchmarks/peers.py $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -q

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
