PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: install demo test test-all accelerator lint docs bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

demo: install
	$(BIN)/hdline run configs/quickstart.toml --out out

test: install
	$(PYTEST) -m "not slow and not thorough"

test-all: install docs
	$(PYTEST)
	JAX_ENABLE_X64=0 $(PYTEST) -m "not slow"

# With USE=python, this runs in an environment that already has hdline[test] and JAX for a device.
REPORT ?= out/accelerator.md
accelerator: $(if $(USE),,install)
	$(or $(USE),$(BIN)/python) -m benchmarks.accelerator $(REPORT)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

bench: install
	$(BIN)/python -m benchmarks
