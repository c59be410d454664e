# `make serve` and `make test` each do all their own set-up.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The NVIDIA driver's major version, if there is one.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+')
# One of PyTorch's own builds in place of PyPI's, which is for CUDA 13 and needs driver 580.
TORCH_BUILD ?= $(shell [ "$(DRIVER)" -lt 580 ] 2>/dev/null && echo cu126)
TORCH := $(TORCH_BUILD:%=.venv/.torch-%)
CUDA_ENV ?= .venv/cuda

.PHONY: compiler serve test lint soak gpu cuda-check mini tools

serve: .venv/.serve $(if $(DRIVER),compiler)
	$(BIN)/worldengine serve $(ARGS)

test: lint tools
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/.dev node_modules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	npm run --silent check

soak: .venv/.dev tools $(if $(shell command -v micromamba),.tools/seaweedfs)
	@.ci/tools buildah debootstrap
	PATH="$$PATH:$(CURDIR)/.tools/seaweedfs/bin" $(BIN)/pytest -m soak -s $(ARGS)

.tools/seaweedfs:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

gpu: .venv/.dev compiler
	$(BIN)/pytest -m soak -s tests/gpu $(ARGS)

# c4a70fc is release 0.1.0.
cuda-check: $(CUDA_ENV)/.installed
	$(CUDA_ENV)/bin/python -m benchmarks.cuda_check $(or $(ARGS),--against c4a70fc)

mini: .venv/.dev
	$(BIN)/worldengine train mini --out runs/mini $(ARGS)

tools:
	@.ci/tools redis-server chromium curl jq

# torch.compile builds kernels at run time. The server also runs without these, but more slowly.
compiler: | $(BIN)/pip
	@.ci/tools gcc g++ || echo "Install gcc and g++: the models cannot be compiled without them." >&2
	@[ -f "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] \
	    || .ci/tools "$$($(BIN)/python -c 'import sys; print("python%d.%d-dev" % sys.version_info[:2])')" \
	    || echo "Install Python's headers (Python.h): the models cannot be compiled without them." >&2

node_modules: package-lock.json
	@.ci/tools npm
	npm ci --no-audit --no-fund
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON.")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || .ci/tools python3-venv
	$(PYTHON) -m venv .venv

.venv/.torch-%: constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --index-url https://download.pytorch.org/whl/$* "$$(grep ^torch== $<)+$*"
	@rm -f .venv/.torch-*
	@touch $@

# With ===, a CPU build of the same version does not do.
$(CUDA_ENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(CUDA_ENV)
	$(CUDA_ENV)/bin/python -m pip install --quiet --editable . "$$(sed -n 's/^torch==/&=/p' constraints.txt)"
	@touch $@

.venv/.serve: pyproject.toml constraints.txt $(TORCH) | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt $(TORCH) | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.serve
