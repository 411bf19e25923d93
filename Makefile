PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint bench

demo: .venv/.installed
	$(BIN)/nnlab demo

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadgroup

test-gpu: .venv/.installed-dev
	$(BIN)/pytest -m gpu -rs

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev .venv/peers
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.speed

# Without their own requirements, which pin old versions of torch and Lightning.
.venv/peers: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ fvcore cleanlab==2.9.0 aum==1.0.2 delve==0.1.50 \
		lightning-bolts==0.7.0 pandas termcolor tensorboardX

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
