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
TEST_STAMP := $(VENV)/.installed-test-$(or $(CUDA),cpu)

.PHONY: demo test test-gpu bench-gpu proto

demo: $(RUN_STAMP)
	$(BIN)/python examples/demo.py

test: $(TEST_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/pytest -q -n 2

test-gpu: $(TEST_STAMP)
	MESHPLAN_REQUIRE_GPU=1 $(BIN)/pytest -q tests/gpu

bench-gpu: $(TEST_STAMP)
	$(BIN)/python -m benchmarks.gpu

proto: $(VENV)/protoc/.installed
	$(VENV)/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. $(PROTOS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(RUN_STAMP): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.$(if $(CUDA),[$(CUDA)])'
	touch $@

$(TEST_STAMP): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[test,$(or $(CUDA),no-driver)]'
	touch $@ $(RUN_STAMP)

# An environment of its own, because the generator pins an old protobuf.
$(VENV)/protoc/.installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(PROTOC)
	touch $@
