# Each target sets up .venv by itself, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint docs bench soak fuzz

demo: .venv/.package
	$(BIN)/python examples/demo.py

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/mkdocs build --strict

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.durability.soak --kills 1000

fuzz: .venv/.fuzz
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz $(ARGS)

.venv/.package: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.package
	$(PIP) --editable '.[dev]'
	touch $@

.venv/.docs: .venv/.package
	$(PIP) --editable '.[docs]'
	touch $@

.venv/.fuzz: .venv/.package
	$(PIP) --editable '.[fuzz]'
	touch $@
