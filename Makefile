# Every target sets up what it needs in .venv. A torch that PYTHON already has is kept.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

NATIVE := $(shell find csrc -type f)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test build tools lint format bench clean

demo: build
	$(BIN)/python -m lipkern demo

test: tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 $(ARGS)

bench: tools
	$(BIN)/python -m benchmarks $(ARGS)

lint: tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

build: $(VENV)/.built

tools: $(VENV)/.tested

$(VENV)/.created:
	$(PYTHON) -m venv $$($(PYTHON) -c "import torch" 2>/dev/null && echo --system-site-packages) $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(PIP) torch==2.13.0
	$(PIP) "scikit-build-core>=0.11" "pybind11>=2.13" "cmake>=3.24" ninja
	touch $@

$(VENV)/.built: $(VENV)/.created pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Compiling the kernels. The first time takes a minute, or several with CUDA."
	$(PIP) --no-build-isolation --config-settings=build-dir=build/native --editable ".[demo]"
	touch $@

# Installing the same build again adds only the extras.
$(VENV)/.tested: $(VENV)/.built
	$(PIP) --no-build-isolation --config-settings=build-dir=build/native --editable ".[test,lint]"
	touch $@

clean:
	rm -rf build $(VENV)/.built
