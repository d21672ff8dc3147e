# `make bench` and `make test` do all their own set-up, in .venv.
MODEL ?= smollm2
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# MLX needs Python 3.11 or later and, on a Mac, one that is built for arm64.
USABLE := import platform, sys; sys.exit(sys.version_info < (3, 11) or (sys.platform == "darwin" and platform.machine() != "arm64"))
CANDIDATES := python3 python3.14 python3.13 python3.12 python3.11 /opt/homebrew/bin/python3
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p -c '$(USABLE)' 2>/dev/null && echo $$p && break; done)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard metal_decode/kernels/cpu/native/*)

.PHONY: bench test test-all test-metal lint install results mac-report

bench: install
	$(BIN)/metal-decode bench "$(MODEL)" $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) --slow $(ARGS)

test-metal: $(VENV)/.dev
	$(PYTEST) --slow -m metal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

mac-report: install
	$(BIN)/python -m benchmarks.mac_report $(if $(filter file,$(origin MODEL)),,"$(MODEL)") -- $(ARGS)

install: $(VENV)/.installed

results: $(VENV)/.dev
	$(BIN)/python -m pip install llama-cpp-python
	PATH="$(abspath $(BIN)):$$PATH" results/remake.sh

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "error: no Python 3.11 or later was found (on a Mac it must be arm64); install one with 'brew install python' or your package manager, or set PYTHON" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV) || { echo "error: $(PYTHON) cannot make a virtual environment; on Debian or Ubuntu, install python3-venv" >&2; exit 1; }

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing metal-decode into $(VENV). pip downloads the packages, and on Linux then compiles the C++ kernels for a minute or two."
	$(BIN)/python -m pip install --editable .
	@touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing metal-decode and its test tools into $(VENV). pip downloads the packages, and on Linux then compiles the C++ kernels for a minute or two."
	$(BIN)/python -m pip install --editable '.[dev]'
	@touch $@ $(VENV)/.installed
