PYTHON ?= python3
BIN := .venv/bin
PEERS ?= .venv/peers

.PHONY: accuracy bench bench-paths bench-plants demo paper test lint

demo: .venv/.installed
	$(BIN)/sdefit demo

paper: .venv/.installed
	$(BIN)/python benchmarks/paper

accuracy: .venv/.installed
	$(BIN)/python benchmarks/accuracy.py $(ARGS)

bench: bench-paths bench-plants

bench-paths: .venv/.installed-bench
	$(BIN)/python benchmarks/peers.py $(ARGS)

bench-plants: .venv/.installed $(PEERS)/.installed
	$(BIN)/python benchmarks/plants.py --peers $(PEERS)/bin/python $(if $(LOGS),--logs "$(LOGS)") $(PLANT_ARGS)

$(PEERS)/.installed: benchmarks/plant_peers.txt | $(BIN)/python
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install -q -r $<
	touch $@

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
