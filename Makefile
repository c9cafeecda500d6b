PYTHON ?= python3
VENV ?= .venv
PIP_FLAGS ?=
ARGS ?=
JOBS ?= 2

BIN := $(VENV)/bin
MODELS := resnet18 resnet50 convnext_tiny mobilenetv2_100 efficientnet_b0

.PHONY: help demo test test-windows nets lint format bench gpu-check wheel

help: ## List the targets. They set up what they need in .venv; ARGS="..." adds options
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

demo: $(VENV)/.installed-models ## Time a ResNet against eager PyTorch; downloads no model
	$(BIN)/stridewise bench resnet18 --against eager $(ARGS)

test: $(VENV)/.installed-dev ## Run the tests; ARGS="-m slow" runs the long ones
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

test-windows: $(VENV)/.installed-dev ## Run the tests that need no torch on Windows' Python, under Wine; ARGS="PATH..." runs those instead
	PYTHON=$(BIN)/python .ci/wine -m pytest -rs $(or $(ARGS),--torch=blocked)
	$(BIN)/python -m pytest -m slow tests/system/test_wine.py

nets: $(VENV)/.installed-dev ## Compare 2,000 random nets with eager, on fresh seeds; ARGS="--shrink" cuts failures down
	$(BIN)/python -m tests.nets $(ARGS)

lint: $(VENV)/.installed-dev ## Check style, formatting, types and the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.installed-dev ## Format the code and apply ruff's safe fixes
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.installed-peers ## Time five models, at batch 1 and 8, against every peer
	$(BIN)/stridewise bench $(MODELS) --batch 1 --batch 8 --against all $(ARGS)

gpu-check: ## Check values on an NVIDIA GPU, then time it against eager and Inductor; installs nothing
	STRIDEWISE_ANY_TORCH=1 PYTHONPATH=src $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

wheel: $(VENV)/.installed-dev ## Build the wheel and the source archive into dist/
	$(BIN)/python -m build

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. An existing environment is added to, never rebuilt.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install $(PIP_FLAGS) --editable ".[$*]"
	@touch $@
