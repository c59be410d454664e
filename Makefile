# `make serve` and `make test` each do all their own set-up.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: serve test lint soak gpu mini tools

serve: .venv/.serve
	$(BIN)/worldengine serve $(ARGS)

test: lint tools
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/.dev node_modules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	npm run --silent check

soak: .venv/.dev tools
	$(BIN)/pytest -m soak -s $(ARGS)

gpu: .venv/.dev
	timeout 480 $(BIN)/pytest -m soak -s tests/gpu $(ARGS)

mini: .venv/.dev
	$(BIN)/worldengine train mini --out runs/mini $(ARGS)

tools:
	@.ci/tools redis-server chromium curl jq

node_modules: package-lock.json
	@.ci/tools npm
	npm ci --no-audit --no-fund
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON.")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || .ci/tools python3-venv
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.serve
