PYTHON ?= python3
BIN := .venv/bin
PROTO_BIN := .venv-protos/bin
BUF ?= npx --yes @bufbuild/buf@1.76.0

# The build of torch: TORCH=cu130, cu126 or cpu, or any TORCH_INDEX_URL, where an empty one is pip's own index.
# .venv remembers the choice. A new one gets pip's own build, unless a card or its driver is too old for CUDA 13.
INSTALLED_INDEX_URL := $(shell cat .venv/torch-index 2>/dev/null)
ifeq ($(wildcard .venv/torch-index),)
TORCH ?= $(shell nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null | LC_ALL=C awk \
	'/^[0-9]/ { old += $$1 + 0 < 7.5 || $$2 + 0 < 580; new += $$1 + 0 >= 10 } END { if (old && !new) print "cu126" }')
endif
TORCH_INDEX_URL ?= $(or $(addprefix https://download.pytorch.org/whl/,$(TORCH)),$(INSTALLED_INDEX_URL))
TORCH_INDEX := $(addprefix --index-url ,$(TORCH_INDEX_URL))

# Whole files go to each worker, in the order that tests/conftest.py gives. ARGS="-n 0" runs in one process.
# A worker that dies ends the run, since its successor would be given the same test.
PYTEST := $(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder --max-worker-restart 0

.PHONY: run test test-slow lint protos check-protos proto-baseline remove-torch

# make run ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
run: .venv/installed
	exec $(BIN)/triptych serve $(ARGS)

# A -m in ARGS replaces this one: make test ARGS="-m gpu"
test: .venv/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

# Cross-compiles, packaging, whole models under Triton's interpreter, and tests that start many processes.
test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv-protos/installed
	protos/generate.sh $(PROTO_BIN) protos

check-protos: .venv-protos/installed
	$(BUF) lint protos
	$(BUF) format --diff --exit-code protos
	$(BUF) breaking protos --against protos/baseline.binpb
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && protos/generate.sh $(PROTO_BIN) "$$fresh" && \
	diff -r -x '*.proto' -x '__*' -x py.typed "$$fresh/triptych" protos/triptych || \
	{ echo "The stubs are out of date; run make protos."; exit 1; }

proto-baseline: check-protos
	$(BUF) build protos --exclude-source-info --output protos/baseline.binpb

%/bin/pip:
	$(PYTHON) -m venv $*

.venv/torch-index: constraints.txt | .venv/bin/pip
	$(BIN)/pip install -c constraints.txt torch $(TORCH_INDEX)
	echo '$(TORCH_INDEX_URL)' > $@

ifneq ($(TORCH_INDEX_URL),$(INSTALLED_INDEX_URL))
.venv/torch-index: remove-torch
endif

# pip takes one build of a release for another, and the libraries of CUDA 12 and 13 overwrite each other's files.
# The first line keeps the old build if the index has no other.
remove-torch: | .venv/bin/pip
	$(BIN)/pip index versions torch $(TORCH_INDEX) > /dev/null
	rm -f .venv/torch-index
	$(BIN)/pip uninstall -y torch $$($(BIN)/pip list --format freeze | grep -E '^(triton|nvidia|cuda)[-_=]')

.venv/installed: pyproject.toml .venv/torch-index
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml .venv/torch-index
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed

.venv-protos/installed: protos/requirements.txt | .venv-protos/bin/pip
	$(PROTO_BIN)/pip install -q -r $<
	touch $@
