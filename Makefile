PYTHON ?= python3
BIN = .venv/bin

.PHONY: install demo test lint docs bench accuracy

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/run recipe=dbrx_int8kv output=outputs/demo overwrite=true
	$(BIN)/quantkiln verify outputs/demo

test: install
	$(BIN)/pytest --numprocesses 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: install
	$(BIN)/python docs/generate_keys.py

# The peer gets an environment of its own, as it pins other library versions.
.bench/peer/installed: constraints.txt
	$(PYTHON) -m venv .bench/peer
	.bench/peer/bin/pip install --quiet --constraint constraints.txt torch llmcompressor==0.15.0
	touch $@

bench: install .bench/peer/installed
	$(BIN)/python benchmarks/speed.py $(ARGS)

accuracy: install .bench/peer/installed
	$(BIN)/python benchmarks/accuracy.py $(ARGS)
