BIN := .venv/bin
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
VERSION := $(shell cat .python-version)
# The interpreter itself, even if the one on PATH is that of the environment about to be replaced.
PYTHON := $(realpath $(shell command -v python$(VERSION) || command -v python3))
READY := .venv/.ready
CREATE = $(CONDA) create --yes --quiet --override-channels --channel conda-forge --prefix
DETECTRON2 := .venv/lib/python$(VERSION)/site-packages/detectron2
# Triton builds its kernels at run time, with a C compiler from PATH.
GPU_PACKAGES := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),gcc)
# Every dependency must have a build for the interpreter, so a later version than VERSION does not do.
CHECK_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")'
INSTALL := $(BIN)/python -m pip install --quiet --editable '.[export,dev]'
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: env demo test lint bench

env: $(READY)

demo: $(READY)
	$(BIN)/geco train demo --output runs/demo --resume
	$(BIN)/geco compare runs/demo/model_final.pth --output runs/demo/pictures \
		--data scenes_clear scenes_fog scenes_night scenes_rain scenes_unknown

test: $(READY)
	$(BIN)/pytest -q -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): .venv/.detectron2 requirements.txt setup.cfg
	$(INSTALL)
	touch $@

# An environment of another Python version is rebuilt.
ifneq ($(shell $(BIN)/python $(CHECK_VERSION) >/dev/null 2>&1 && echo matches),matches)
.PHONY: .venv/.detectron2
endif

# This file marks the environment as made here. No other is ever deleted.
.venv/.detectron2: .python-version
	@if [ -e .venv ] || [ -L .venv ] && [ ! -e $@ ]; then \
		echo "There is a .venv that make did not make. Move or delete it, or use it without make."; \
		exit 1; fi
ifeq ($(CONDA),)
	@$(PYTHON) $(CHECK_VERSION) || { \
		echo "GeCo needs Python $(VERSION), and '$(PYTHON)' is not that version. Install it or micromamba," \
			"or run: make env CONDA= PYTHON=/path/to/python$(VERSION)"; \
		exit 1; }
	rm -rf .venv
# The wheels come first, so that a missing one is found before the long build.
# GeCo uses none of Detectron2's CUDA operators, which fail to build where the toolkit is not PyTorch's.
	trap 'rm -rf .venv' EXIT; trap 'exit 1' INT TERM; $(PYTHON) -m venv .venv \
		&& $(INSTALL) 'setuptools<82' wheel ninja \
		&& CUDA_VISIBLE_DEVICES= FORCE_CUDA=0 $(BIN)/python -m pip install --quiet --no-build-isolation \
			git+https://github.com/facebookresearch/detectron2.git \
		&& trap - EXIT
else
	rm -rf .venv
# Detectron2's Python files run with any Python and PyTorch, whichever its package was built for.
	trap 'rm -rf .venv' EXIT; trap 'exit 1' INT TERM; \
		$(CREATE) '$(CURDIR)/.venv' python=$(VERSION) pip $(GPU_PACKAGES) \
		&& $(CREATE) '$(CURDIR)/.venv/package' --no-deps 'detectron2=0.6=cpu*' \
		&& mv .venv/package/lib/python3.??/site-packages/detectron2 $(DETECTRON2) \
		&& rm -r .venv/package $(DETECTRON2)/_C.* && cp tools/no_operators.py $(DETECTRON2)/_C.py \
		&& trap - EXIT
endif
	touch $@
