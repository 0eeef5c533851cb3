PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
GPUS := $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU)
BY_FILE := -n 2 --dist loadfile --no-loadscope-reorder
NO_CUDA := This torch cannot use the GPU. Delete .venv, and set TORCH_INDEX for your CUDA.

.PHONY: setup flash-attn demo test test-all chaos test-slow test-real lint bench gpu-check docs

setup: $(INSTALLED)

# Torch goes first and alone, so that nothing else chooses its version.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch $(TORCH_INDEX:%=--index-url %)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
ifneq ($(GPUS),)
	$(BIN)/python -c 'import torch; exit(not torch.cuda.is_available() and "$(NO_CUDA)")'
endif
	$(BIN)/python -m compileall -q sft sft_core tasks flows deployments
	touch $@

# It needs nvcc, and compiles for about an hour. Only models on the plain path gain from it.
flash-attn: $(INSTALLED)
	$(BIN)/pip install --verbose --no-build-isolation --no-deps flash-attn

demo: $(INSTALLED)
	$(BIN)/sft run cot-verify --demo

test: $(INSTALLED)
	$(BIN)/pytest $(BY_FILE) -m 'not slow'

# Tests of tiny models run side by side; those of real ones get all the cores.
REAL := tests/flows/test_demos.py tests/test_installation.py tests/test_tutorial.py

test-all: test chaos test-slow test-real

test-slow: $(INSTALLED)
	$(BIN)/pytest $(BY_FILE) -m slow --ignore=tests/chaos $(REAL:%=--ignore=%)

test-real: $(INSTALLED)
	OMP_NUM_THREADS=$$(nproc) $(BIN)/pytest $(REAL)

chaos: $(INSTALLED)
	$(BIN)/pytest -n 2 tests/chaos

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

BESIDE := $(RELEASE:%=--release %)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.training $(if $(GRADED),--graded $(GRADED)) $(BESIDE)
	$(if $(PROBLEMS),$(BIN)/python -m benchmarks.generation --problems $(PROBLEMS))
	$(BIN)/python -m benchmarks.fixed_cost $(BESIDE)
	$(BIN)/python -m benchmarks.pipeline $(if $(GRADED),--graded $(GRADED))
	$(BIN)/python -m benchmarks.nights
	for seed in 1 2 3; do $(BIN)/python -m benchmarks.increments nights --seed $$seed || exit; done
	$(BIN)/python -m benchmarks.increments demo
	$(BIN)/python -m benchmarks.sampling
	$(BIN)/python -m benchmarks.trust cost
	$(BIN)/python -m benchmarks.beams
	$(BIN)/python -m benchmarks.serving $(if $(GRADED),--graded $(GRADED))

# It installs nothing, so it also runs on a host whose own Python has the libraries.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check '$(or $(OUT),.)/gpu-check.json'

docs: $(INSTALLED)
	$(BIN)/python docs/settings_reference.py > docs/settings.md
