# Each target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The version that the tests and the figures use. The package itself takes any from 2.11 on.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
NATIVE := $(shell find CMakeLists.txt csrc -type f)
CXX_FILES := $(filter %.h %.cpp %.cu %.cuh,$(NATIVE))

.PHONY: demo test lint format sanitize test-arm bench gpu-check

demo: $(VENV)/installed
	$(BIN)/fmgnn-fast demo

test: $(VENV)/installed $(VENV)/tools
	$(BIN)/pytest -n 2 --dist loadgroup

lint: $(VENV)/installed $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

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
	$(PYTHON) bench/gpu_check.py $(STAGE)

define cpp_tests
	$(BIN)/cmake -S csrc/tests -B $(1) $(2)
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
	$(BIN)/pip install --editable . --config-settings=build-dir=build/editable
	touch $@
