PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile

.PHONY: run test lint figures benchmarks

run: .venv/installed
	$(BIN)/vfl-repro $(ARGS)

# glibc would otherwise hand large tensors' memory back to the system and fetch it again.
test: export MALLOC_TRIM_THRESHOLD_ := 268435456
test: export MALLOC_MMAP_THRESHOLD_ := 33554432
test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Redraws every figure from the committed numbers.
figures: .venv/installed
	$(BIN)/vfl-repro study=paper figure=all redraw=outputs/reference $(ARGS)

benchmarks: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[benchmarks]"
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else \
		"vfl_repro needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv, which takes a few minutes."
	$(INSTALL) -c constraints.txt -e ".[dev]"
	@# pip would compile on one core, and thousands of files that are never imported.
	@$(BIN)/python -m compileall -qq -j 0 -x '/tests/|/transformers/models/' .venv/lib vfl_repro || true
	touch $@
