# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# The extra that matches the NVIDIA driver: cuda12, cuda13, or nothing.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Za-z ]* Version: *\([0-9]*\).*/\1/p' \
	| awk '$$1 >= 12 { print ($$1 == 12 ? "cuda12" : "cuda13"); exit }')
CUDA := $(CUDA)

PROTOS := $(shell find planner mesh strategy cuda_kernels -name '*.proto')
# Holds the generator of protobuf 5.29, the oldest runtime that pyproject.toml allows.
PROTOC := grpcio-tools==1.71.0

RUN_STAMP := $(VENV)/.installed-$(or $(CUDA),cpu)

# PyTorch's wheel requires the CUDA 13 libraries, so it cannot share an environment with CuPy for CUDA 12. There,
# `make test` gets an environment of its own, and the GPU targets run without PyTorch.
ifeq ($(CUDA),cuda12)
TEST_VENV := $(VENV)/test
TEST_CUDA := no-driver
GPU_STAMP := $(VENV)/.installed-pytest
else
TEST_VENV := $(VENV)
TEST_CUDA := $(or $(CUDA),no-driver)
GPU_STAMP = $(TEST_STAMP)
endif
TEST_BIN := $(TEST_VENV)/bin
TEST_STAMP := $(TEST_VENV)/.installed-test-$(TEST_CUDA)

.PHONY: demo test test-gpu bench-gpu proto

demo: $(RUN_STAMP)
	$(BIN)/python examples/demo.py

test: $(TEST_STAMP)
	$(TEST_BIN)/ruff check .
	$(TEST_BIN)/ruff format --check .
	$(TEST_BIN)/mypy
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 $(TEST_BIN)/pytest -q -n 2

test-gpu: $(GPU_STAMP)
	MESHPLAN_REQUIRE_GPU=1 $(BIN)/pytest -q tests/gpu

bench-gpu: $(GPU_STAMP)
	$(BIN)/python -m benchmarks.gpu

proto: $(VENV)/protoc/.installed
	$(VENV)/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. $(PROTOS)

$(VENV)/bin/pip $(VENV)/test/bin/pip $(VENV)/protoc/bin/pip: %/bin/pip:
	$(PYTHON) -m venv $*

$(RUN_STAMP): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.$(if $(CUDA),[$(CUDA)])'
	touch $@

$(TEST_STAMP): pyproject.toml | $(TEST_BIN)/pip
	$(TEST_BIN)/pip install -q -e '.[test,$(TEST_CUDA)]'
	touch $@

$(VENV)/.installed-pytest: $(RUN_STAMP)
	$(BIN)/pip install -q pytest
	touch $@

# An environment of its own, because the generator pins an old protobuf.
$(VENV)/protoc/.installed: Makefile | $(VENV)/protoc/bin/pip
	$(@D)/bin/pip install -q $(PROTOC)
	touch $@
