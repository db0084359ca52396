PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test gpu-test lint install

# Records a small game and trains a model of it that can be played, in outputs/demo.
demo: install
	$(BIN)/python tools/demo.py

test: install
	$(BIN)/python -m pytest -q -n 2

gpu-test: install
	$(BIN)/python -m pytest -q -n 0 -rs -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

$(VENV)/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
