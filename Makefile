PYTHON ?= python3
VENV := .venv/bin
INSTALLED := .venv/installed
SOURCES := pyproject.toml constraints.txt setup.py CMakeLists.txt $(wildcard csrc/*.* csrc/cpu/*)
# The oldest release that is allowed, in a folder of its own. Triton exists for Linux alone.
OLDEST_TRITON := $(if $(filter Linux,$(shell uname)),.venv/triton-3.6.0)

.PHONY: install train test test-all lint bench gpu-report

install: $(INSTALLED)

$(INSTALLED): $(SOURCES)
	$(PYTHON) -m venv .venv
	$(VENV)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	$(VENV)/cdt-fast --version
	touch $@

train: $(INSTALLED)
	$(VENV)/python -m cdt_fast.train --env walker2d $(ARGS)

# Passive waiting: the workers share the cores, and a spinning thread would starve the other's.
PYTEST := OMP_WAIT_POLICY=passive $(VENV)/python -m pytest -n 2 --dist worksteal
test: lint
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: lint $(OLDEST_TRITON)
	OLDEST_TRITON=$(abspath $(OLDEST_TRITON)) $(PYTEST) $(ARGS)

.venv/triton-%: | $(INSTALLED)
	$(VENV)/python -m pip install --no-deps --target $@ triton==$*

lint: $(INSTALLED)
	$(VENV)/ruff check .
	$(VENV)/ruff format --check .
	$(VENV)/mypy
	$(VENV)/lint-imports --no-logo

bench: $(INSTALLED)
	$(VENV)/python -m bench.report $(ARGS)

# A GPU server often has its own stack and no network, so $(PYTHON) is used if it has all this.
GPU_NEEDS := torch, triton, pybind11, setuptools, h5py, safetensors, matplotlib, pytest_benchmark
BUILT = cdt_fast/_C$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')
gpu-report:
	@set -e; python=$(PYTHON); began=$$(date +%s); \
	if $$python -c 'import $(GPU_NEEDS)' 2>/dev/null; then \
	  [ -z "$$(find $(SOURCES) -newer $(BUILT) 2>&1)" ] || $$python setup.py build_ext --inplace; \
	else $(MAKE) install; python=$(VENV)/python; began=$$(date +%s); fi; \
	$$python -m bench.gpu_report --began $$began $(ARGS)
