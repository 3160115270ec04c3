# Each target sets up all that it needs: the environment, CRIU, and the CuPy that fits the driver.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CRIU := build/criu
# Extra arguments for pytest or the benchmark, such as ARGS="-m gpu".
ARGS ?=
# More than the cores: tests also wait.
JOBS ?= 4

DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12))
COMMA := ,
EXTRAS := lab$(if $(CUDA),$(COMMA)cuda$(CUDA))
# The GPU tests also try these. PyTorch is pinned to keep the suite's time and results steady.
TEST_PACKAGES := torch==2.13.0 $(if $(CUDA),'jax[cuda$(CUDA)]' 'numba-cuda[cu$(CUDA)]')
LAB_SOURCES := $(shell find labextension/src labextension/style -type f) labextension/package.json

export PATH := $(abspath $(BIN)):$(PATH)
# Compiling every installed file takes longer than the install. Python compiles those that are used, and must keep them.
INSTALL := $(BIN)/pip install --quiet --no-compile
# The tests' ordinary users cannot keep them, and would compile these again and again.
WARM_UP := import ipykernel.debugger, ipykernel.kernelapp, joblib, jupyter_server.serverapp, pandas, torch._dynamo
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint lint-python lint-lab tools bench costs overhead soak checkpoint-soak restarts stress criu criu-program criu-wheel

demo: criu
	$(BIN)/jupyter-gpusnap demo

test:
	@$(MAKE) --no-print-directory --jobs 2 tools
	@command -v chromium-headless-shell chromium chromium-browser google-chrome >/dev/null || \
		echo "The browser tests need Chromium on PATH: sudo apt-get install chromium-headless-shell" >&2
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: lint-python lint-lab

lint-python: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-lab: $(VENV)/.package
	cd labextension && npm run lint && npm run typecheck

bench: criu
	$(INSTALL) dill matplotlib $(if $(CUDA),torch==2.13.0)
	$(BIN)/python benchmarks/speed $(ARGS)

# Kishu brings packages that replace parts of the standard library, so it has an environment of its own.
costs: tools
	test -e build/kishu/bin/kishu || { $(PYTHON) -m venv build/kishu && build/kishu/bin/pip install --quiet kishu==0.3.4; }
	KISHU_PYTHON=$(abspath build/kishu/bin/python) $(BIN)/python benchmarks/costs $(ARGS)

overhead: criu
	$(BIN)/python benchmarks/overhead.py

soak: criu
	$(BIN)/python benchmarks/soak.py

checkpoint-soak: tools
	$(BIN)/python benchmarks/checkpoint_soak.py $(ARGS)

stress: criu
	$(BIN)/python benchmarks/stress $(ARGS)

restarts: criu
	$(BIN)/python benchmarks/restarts.py $(ARGS)

# All that the tests need.
tools: criu $(VENV)/.tests $(BIN)/configurable-http-proxy

# Where the build has failed, `setup` settles for another CRIU.
criu: $(VENV)/.package criu-program
	$(BIN)/jupyter-gpusnap setup $$([ -z "$$JUPYTER_GPUSNAP_CRIU" -a -e $(CRIU) ] && echo --from $(CRIU))

# It needs no environment, so it can be built while pip installs. It is rebuilt only when etc/criu has changed.
criu-program:
	-$(if $(JUPYTER_GPUSNAP_CRIU),,$(PYTHON) -m jupyter_gpusnap.cli.criu.build $(CRIU))

criu-wheel:
	$(PYTHON) -m jupyter_gpusnap.cli.criu.wheel dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml hatch_build.py $(LAB_SOURCES) $(wildcard jupyter_gpusnap/*/*.[ch]) | $(BIN)/pip
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@

# JupyterHub's proxy.
$(BIN)/configurable-http-proxy: | $(BIN)/pip
	npm install --silent --global --prefix $(VENV) configurable-http-proxy@5

# By name, which pip finds installed: `.[test]` would build the Lab extension a second time.
# s3fs needs an older botocore, and pip would try every boto3 for moto until it came to the one that matches.
$(VENV)/.tests: $(VENV)/.package
	$(INSTALL) s3fs
	$(INSTALL) $(TEST_PACKAGES) 'jupyter-gpusnap[test]' \
		"boto3<=$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')"
	$(BIN)/python -c '$(WARM_UP)'
	touch $@

$(VENV)/.lint: $(VENV)/.package
	$(INSTALL) 'jupyter-gpusnap[lint]'
	touch $@
