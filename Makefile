PYTHON ?= python3
BIN := .venv/bin
PROTO_BIN := .venv-protos/bin
BUF ?= npx --yes @bufbuild/buf@1.76.0

# Whole files go to each worker, in the order that tests/conftest.py gives. ARGS="-n 0" runs in one process.
# A worker that dies ends the run, since its successor would be given the same test.
PYTEST := $(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder --max-worker-restart 0

.PHONY: run test test-slow lint protos check-protos proto-baseline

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

.venv/installed: pyproject.toml constraints.txt | .venv/bin/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/bin/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed

.venv-protos/installed: protos/requirements.txt | .venv-protos/bin/pip
	$(PROTO_BIN)/pip install -q -r $<
	touch $@
