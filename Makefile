PYTHON ?= python3
BIN := .venv/bin
# A folder's date changes when a file is added to it, which a strict editable install must hear of.
PACKAGES := $(shell find ood_models tasks flows infra -type d -not -name __pycache__)

.PHONY: run install test test-slow lint bench docs

run: install
	$(BIN)/mood sweep digits --preset fast

install: .venv/installed

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/api.py

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Strict, because mypy cannot otherwise follow flows/ to its installed name, mood.flows.
.venv/installed: $(BIN)/pip pyproject.toml infra/constraints.txt $(PACKAGES)
	$(BIN)/pip install --quiet --constraint infra/constraints.txt \
		--editable '.[dev,servers]' --config-settings editable_mode=strict
	touch $@
