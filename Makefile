# Each target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The version that the tests and the figures use. The package itself takes any from 2.11 on.
TORCH ?= torch==2.13.0
# The `cuda` back end takes minutes to compile, so it is built only where a GPU can run it.
CUDA ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo ON || echo OFF)

BIN := $(VENV)/bin
EXTRAS := bench,geoopt,hypll,index,pykeen,tune
NATIVE := $(shell find CMakeLists.txt csrc -type f -not -name "*.pyc") $(wildcard fmgnn_fast/op_table/*.py)
CXX_FILES := $(filter %.h %.cpp %.cu %.cuh,$(NATIVE))
# Two processes with one thread each. The tests of threading set their own number.
IN_PARALLEL := -n 2 --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(IN_PARALLEL)
OLDEST_TRITON := $(shell sed -nE 's/.*"triton>=([0-9.]+).*/\1/p' pyproject.toml)
OLD_TRITON_DIR := $(abspath $(VENV))/triton-$(OLDEST_TRITON)
FLOORS := build/floors-venv
FLOORS_INSTALL := $(BIN)/uv pip install --quiet --python $(FLOORS)

.PHONY: demo test test-rest test-all test-wheel test-floors test-arm
.PHONY: lint docs format sanitize bench gpu-check

demo: $(VENV)/installed
	$(BIN)/fmgnn-fast demo

# Every op, back end and command, in about five minutes. tests/matrix.py chooses the cases.
test: $(VENV)/installed $(VENV)/tools
	$(PYTEST) --matrix=quick
	$(PYTEST) --matrix=quick --compiled

# What CI adds to `test`: the slow tests, all pairs of parameters, and the oldest Triton's compiler.
# Compiling is half of CI's hour, so the two versions share the targets out. The oldest runs each op
# in float32, the model and the budgets. `test-all` runs everything on both.
test-rest: $(VENV)/installed $(VENV)/tools $(OLD_TRITON_DIR)
	$(PYTEST) --matrix=rest
	$(PYTEST) --matrix=rest --compiled -k "not (sm_80 or sm_89 or gfx942)"
	PYTHONPATH=$(OLD_TRITON_DIR) $(PYTEST) --matrix=pairs --compiled \
	  tests/test_triton_compile.py tests/test_triton_language.py tests/test_parity_ptx.py \
	  -k "not (sm_80 or sm_89 or sm_120) and \
	      (not test_parity_ptx or model or (test_every_op and float32))"

test-all: $(VENV)/installed $(VENV)/tools $(OLD_TRITON_DIR)
	$(PYTEST) --matrix=full
	$(PYTEST) --matrix=full --compiled
	PYTHONPATH=$(OLD_TRITON_DIR) $(PYTEST) --matrix=full --compiled

# Builds a wheel from the source archive as `pip install` would, so with `cuda` if there is an nvcc,
# and runs it in a fresh environment outside the checkout: first beside torch alone, and then with
# its dependencies but no extra. The build folder has the install's name, so that a ccache finds
# the same commands.
test-wheel: $(VENV)/tools
	set -e; outside=$$(mktemp -d); trap 'rm -rf "$$outside"' EXIT; \
	TMPDIR="$$outside" CCACHE_BASEDIR="$$outside" \
	  $(BIN)/python -m build --outdir "$$outside" -C build-dir=build/editable; \
	$(PYTHON) -m venv "$$outside/venv"; \
	cd "$$outside"; \
	venv/bin/pip install --quiet --no-compile "$(TORCH)"; \
	venv/bin/pip install --quiet --no-compile --no-deps ./*.whl; \
	venv/bin/python -P "$(CURDIR)/tests/torch_alone.py"; \
	venv/bin/pip install --quiet --no-compile "$(TORCH)" ./*.whl; \
	FMGNN_BACKEND=cpu venv/bin/fmgnn-fast check --device cpu; \
	FMGNN_BACKEND=cpu venv/bin/fmgnn-fast demo --device cpu

# The quick tests on the oldest version of every dependency and build tool in pyproject.toml.
test-floors: $(VENV)/tools
	$(BIN)/uv venv --clear --python $(PYTHON) $(FLOORS)
	$(FLOORS_INSTALL) --resolution lowest-direct -r pyproject.toml --all-extras --group test
	$(FLOORS_INSTALL) --no-deps --no-build-isolation --editable . \
	  -C build-dir=build/floors -C cmake.define.FMGNN_CUDA=$(CUDA)
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest $(IN_PARALLEL) --matrix=quick

lint: $(VENV)/installed $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# The manual and the reference, into build/site.
docs: $(VENV)/installed $(VENV)/tools
	$(BIN)/mkdocs build --strict

format: $(VENV)/tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# The C++ tests under AddressSanitizer and UBSan.
sanitize: $(VENV)/tools
	$(call cpp_tests,build/sanitize,)

# The same tests for 64-bit Arm, under emulation. Needs g++-aarch64-linux-gnu and qemu-user.
test-arm: $(VENV)/tools
	$(call cpp_tests,build/arm,-DFMGNN_SANITIZE=OFF -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	  "-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64;-L;/usr/aarch64-linux-gnu")

bench: $(VENV)/installed $(VENV)/tools
	$(BIN)/pytest --benchmark $(ARGS)

# Uses the Python at hand and no network, as on a rented machine. STAGE=parity|ops|step runs one.
gpu-check:
	$(PYTHON) bench/gpu_check.py $(STAGE) $(ARGS)

define cpp_tests
	$(BIN)/cmake -S csrc/tests -B $(1) -DPython_EXECUTABLE=$(abspath $(BIN))/python $(2)
	$(BIN)/cmake --build $(1) --parallel $(shell getconf _NPROCESSORS_ONLN)
	$(BIN)/ctest --test-dir $(1) --output-on-failure
endef

$(VENV)/base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/pip install --quiet "$(TORCH)"
	touch $@

$(VENV)/tools: $(VENV)/base pyproject.toml
	$(BIN)/pip install --quiet --group dev
	touch $@

$(VENV)/installed: $(VENV)/base pyproject.toml $(NATIVE)
	$(BIN)/pip install --editable ".[$(EXTRAS)]" \
	  -C build-dir=build/editable -C cmake.define.FMGNN_CUDA=$(CUDA)
	touch $@

$(OLD_TRITON_DIR): | $(VENV)/base
	$(BIN)/pip install --quiet --no-deps --target $@ "triton==$(OLDEST_TRITON)"
