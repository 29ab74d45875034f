PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin

.PHONY: demo test lint docs bench calibration

demo: .venv/has-demo
	$(BIN)/python examples/serology.py

test: .venv/has-test
	$(BIN)/python -m pytest

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/has-docs
	$(BIN)/sphinx-build -W --keep-going --quiet docs build/manual

bench: .venv/has-bench
	$(BIN)/python -m benchmarks --write $(ONLY)

calibration: .venv/has-bench
	$(BIN)/python -m benchmarks --write --calibration $(ONLY)

.venv/has-%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[all,$*]'
	touch $@
