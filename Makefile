PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup demo test test-all lint bench docs

setup: $(INSTALLED)

# Torch goes first and alone, so that nothing else chooses its version.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/sft run cot-verify --demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

test-all: test
	OMP_NUM_THREADS=$$(nproc) $(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.training $(if $(GRADED),--graded $(GRADED))
	$(BIN)/python -m benchmarks.pipeline $(if $(GRADED),--graded $(GRADED))

docs: $(INSTALLED)
	$(BIN)/python -m sft_core.reference > docs/settings.md
