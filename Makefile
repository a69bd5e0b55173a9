# Every target sets up its own environment. To choose a release of torch: make test TORCH=torch==2.13.0
TORCH ?= torch
PYTHON ?= python3
# To use a Python that already has torch's CUDA build, and install nothing: make gpu CUDA_PYTHON=python3
CUDA_PYTHON ?= .venv-cuda/bin/python
CUDA_TESTS ?= gpu

BIN := .venv/bin
INSTALLED := .venv/installed
CUDA_INSTALLED := $(if $(filter .venv-cuda/%,$(CUDA_PYTHON)),.venv-cuda/installed)
ON_CUDA = PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}
HAS_GPU = $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU')

.PHONY: demo test test-all test-cuda lint gpu bench

# Eager training of the built-in model peaks at about 35 MiB. It runs on the CPU, as cuBLAS alone takes more than that.
demo: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(BIN)/snugfit run --memory 24MiB --steps 100

# One thread for each worker, or the two would fight over the cores.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m "not slow"

test-all: $(INSTALLED)
	OMP_NUM_THREADS=1 SNUGFIT_CASES=40 $(BIN)/pytest -n 2

# On a GPU if there is one, and otherwise on the mock.
test-cuda: $(CUDA_INSTALLED)
	$(ON_CUDA) OMP_NUM_THREADS=1 $(CUDA_PYTHON) $(if $(HAS_GPU),,-m tests.mockgpu) -m pytest -m "$(CUDA_TESTS)"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: $(CUDA_INSTALLED)
	$(ON_CUDA) benchmarks/gpu.sh $(CUDA_PYTHON)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

# The file holds the TORCH that it was made for, so that asking for another installs again.
ifneq ($(TORCH),$(shell cat $(INSTALLED) 2>/dev/null))
.PHONY: $(INSTALLED)
endif

$(INSTALLED): pyproject.toml
	rm -f $@
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile "$(TORCH)" -e ".[dev]"
	echo "$(TORCH)" > $@

# The mock is written against this release. Compiling all of its Python ahead would take longer than the rest.
.venv-cuda/installed: pyproject.toml
	test -x .venv-cuda/bin/pip || $(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet --no-compile torch==2.14.1 -e ".[dev]"
	touch $@
