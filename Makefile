# Every target sets up what it needs. TORCH pins torch, as in `make test TORCH=torch==2.13.0`.
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install
BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*/*)

.PHONY: demo test lint sanitize bench

demo: $(VENV)/demo.installed
	$(BIN)/dvdp demo

test: $(VENV)/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not network"

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/bench.installed
	mkdir -p runs
	$(BIN)/pytest -q bench/bench_ops.py --benchmark-quiet --benchmark-json runs/ops.json
	$(BIN)/python bench/ops_report.py local runs/ops.json

# The op tests under AddressSanitizer and UBSan, on a copy of the package. Needs GCC.
SANITIZED := $(CURDIR)/build/sanitized
sanitize: $(VENV)/dev.installed
	rm -rf $(SANITIZED)/dvdp_kernels
	mkdir -p $(SANITIZED)
	tar -c --exclude '*.so' dvdp_kernels | tar -x -C $(SANITIZED)
	$(BIN)/cmake -S . -B $(SANITIZED)/cmake -DDVDP_SANITIZE=ON -DDVDP_CUDA=OFF \
	    -DPython_EXECUTABLE=$(abspath $(BIN))/python -Dpybind11_DIR=$$($(BIN)/pybind11-config --cmakedir) \
	    -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(SANITIZED)/dvdp_kernels
	$(BIN)/cmake --build $(SANITIZED)/cmake --parallel 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$(SANITIZED) $(BIN)/pytest -q --capture=sys \
	    -m "not large" -k "not triton" $(patsubst %,tests/ops/band/test_%.py,ops noise checks autograd) \
	    tests/ops/group_norm/test_group_norm.py tests/ops/convolution tests/ops/attention tests/ops/adamw

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) "$(TORCH)" -e ".[$*]"
	touch $@
