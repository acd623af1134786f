# Every target but gpu-check sets up its own virtual environment, and rebuilds what has changed.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
TORCH ?= torch
OUT ?= out
ARGS ?=

BIN := $(abspath $(VENV))/bin
IN_VENV := PATH="$(BIN):$$PATH"
# No isolation and a fixed build directory, so that each install compiles only what has changed.
INSTALL := $(IN_VENV) python -m pip install --no-build-isolation \
	--config-settings=build-dir=$(abspath $(VENV))/build --editable
# Waiting threads sleep, since the test processes share the cores.
PYTEST := OMP_WAIT_POLICY=passive $(IN_VENV) python -m pytest --numprocesses=auto --maxprocesses=8
# Directories are listed too, so that removing a file counts as a change.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cmake csrc)
NATIVE_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-sanitized test-oldest lint bench check-contents check-packages gpu-check
.NOTPARALLEL:

demo: $(VENV)/.installed
	$(IN_VENV) meshattn demo --out $(OUT)/demo --overwrite $(ARGS)

test: $(VENV)/.installed-test
	$(PYTEST) $(ARGS)

# libstdc++ is preloaded too, or the first C++ exception aborts. Capturing only Python's streams lets reports out.
test-sanitized: $(VENV)/.installed-test
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(PYTEST) --capture=sys -m emulator tests/emulator tests/ops $(ARGS)

# The GPU checks run on an older Python and torch.
test-oldest: $(VENV)/.tools
	$(IN_VENV) python -m tools.check_packages --installs oldest

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

bench: $(VENV)/.installed-bench
	$(IN_VENV) python -m bench --out $(OUT)/bench $(ARGS)

# The install's build directory is used again, so this compiles nothing more.
check-contents: $(VENV)/.installed
	$(IN_VENV) python -m tools.check_packages --build-directory $(abspath $(VENV))/build --installs $(ARGS)

check-packages: $(VENV)/.tools
	$(IN_VENV) python -m tools.check_packages $(ARGS)

gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) -m tools.gpu_check --out $(OUT)/gpu-check $(ARGS)

# uv finds $(PYTHON), or downloads it if the machine has only another version.
$(VENV)/.tools: .python-version
	python3 -m venv $(VENV)/bootstrap
	$(VENV)/bootstrap/bin/python -m pip install --quiet uv
	$(VENV)/bootstrap/bin/uv venv --quiet --allow-existing --seed --python $(PYTHON) $(VENV)
	$(BIN)/python -m pip install --upgrade '$(TORCH)' scikit-build-core pybind11 cmake ninja uv
	touch $@

$(VENV)/.installed: $(VENV)/.tools $(BUILD_INPUTS)
	$(INSTALL) .
	touch $@

$(VENV)/.installed-%: $(VENV)/.tools $(BUILD_INPUTS)
	$(INSTALL) '.[$*]'
	touch $@ $(VENV)/.installed
