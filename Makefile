PYTHON_VERSION := $(shell cat .python-version)
CHECK_VERSION := import sys; sys.exit(sys.version_info < tuple(map(int, "$(PYTHON_VERSION)".split("."))))
PYTHON ?= $(shell python$(PYTHON_VERSION) -c '' 2>/dev/null && echo python$(PYTHON_VERSION) || echo python3)
STUDY ?= demo
BIN := .venv/bin
INSTALLED := .venv/.installed
# Empty if .venv is missing, broken or made by an older Python. It is then created again.
VENV_IS_SUPPORTED := $(shell $(BIN)/python -c '$(CHECK_VERSION)' 2>/dev/null && echo yes)

.PHONY: FORCE setup test test-slow test-gpu test-onnx benchmark check reproduce-tables tables

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml .python-version $(if $(VENV_IS_SUPPORTED),,FORCE)
ifndef VENV_IS_SUPPORTED
	@$(PYTHON) -c '$(CHECK_VERSION)' || { \
		echo "fsodbench needs Python $(PYTHON_VERSION) or later, but $(PYTHON) is: $$($(PYTHON) --version 2>&1)." >&2; \
		echo "Install it, or give its path: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
endif
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# One thread for each process: oversubscribed OpenMP threads spin, which makes small models many times slower.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: setup
	$(BIN)/pytest -m slow

test-gpu: setup
	$(BIN)/pytest -m gpu

# ONNX Runtime has no build for Python 3.15, so it gets an environment of its own.
test-onnx: setup
	python3.14 -m venv .venv-onnxruntime
	.venv-onnxruntime/bin/python -m pip install --quiet 'onnxruntime>=1.32.0'
	ONNXRUNTIME_PYTHON=.venv-onnxruntime/bin/python $(BIN)/pytest -m slow tests/bench/test_onnx.py

benchmark: setup
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/seeds.py

include mmdet.mk

check: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(MAKE) test

# STUDY, DATA and RECIPE reach the command through the environment, so spaces and quotes in them are safe.
export STUDY DATA RECIPE
reproduce-tables: setup
	$(BIN)/fsodbench run "$$STUDY" $(if $(DATA),--data "$$DATA") $(if $(RECIPE),--recipe "$$RECIPE")

tables: setup
	$(BIN)/fsodbench report reports
	$(BIN)/python benchmarks/readme_tables.py
