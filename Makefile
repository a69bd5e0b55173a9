# Every target sets up .venv for itself. To choose a release of torch: make test TORCH=torch==2.13.0
TORCH ?= torch
PYTHON ?= python3

BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint gpu bench

# Eager training of the built-in model peaks at about 35 MiB.
demo: $(INSTALLED)
	$(BIN)/snugfit run --memory 24MiB --steps 100

# One thread for each worker, or the two would fight over the cores.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks --device cuda

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

# The file holds the TORCH that it was made for, so that asking for another installs again.
ifneq ($(TORCH),$(shell cat $(INSTALLED) 2>/dev/null))
.PHONY: $(INSTALLED)
endif

$(INSTALLED): pyproject.toml
	rm -f $@
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)" -e ".[dev]"
	echo "$(TORCH)" > $@
