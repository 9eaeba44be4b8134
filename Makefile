PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-all lint bench payload

demo: .venv/.train  ## Train SmolVLM2-256M on the sample; print accuracy before and after
	$(BIN)/reelrl demo

test: .venv/.dev  ## The quick suite
	$(BIN)/pytest -q -m "not slow"

test-all: .venv/.dev  ## Also installs from a wheel and from git, and checks that the real model learns
	$(BIN)/pytest -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench  ## Time a step beside TRL, then measure memory at long context
	$(BIN)/python benchmarks/against_trl.py
	$(BIN)/python benchmarks/long_context.py

payload: .venv/.train  ## Rewrite the files that are generated from the package
	rm -rf data/images data/videos data/manifest.json
	$(BIN)/reelrl data sample --out data
	cp core/reelrl/config/base.yaml commands/base.yaml
	$(BIN)/python -m reelrl.config.reference > docs/settings.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[train,$*]"
	touch $@
