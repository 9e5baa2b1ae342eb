BIN := .venv/bin
# `make run ARGS="--decode 2"`, `make test ARGS="-k parity"`.
ARGS ?=
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: run setup test test-logic lint proto constraints docs

run: setup
	@exec $(BIN)/baton up $(ARGS)

setup:
	@scripts/setup

test: setup
	@scripts/setup-test-tools
	$(PYTEST) $(ARGS)

test-logic: setup
	$(PYTEST) -m "not engine" $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: setup
	scripts/generate-stubs

constraints: setup
	scripts/setup --pin

docs: setup
	$(BIN)/python scripts/settings_table.py
