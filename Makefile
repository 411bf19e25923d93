PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-devices test-field test-gpu lint bench

demo: .venv/.installed
	$(BIN)/nnlab demo

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadgroup

# The simulator changes torch for good, so each kind of device gets processes of its own.
ON_DEVICES := tests/devices tests/conformance/test_promises.py tests/conformance/test_setups.py
test-devices: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --device cuda $(ON_DEVICES)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --device mps $(ON_DEVICES)

# It downloads two small pretrained models from Hugging Face.
test-field: .venv-field/.installed
	OMP_NUM_THREADS=1 .venv-field/bin/python -m pytest -q -n 2 tests/field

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

# A layer over .venv, so that torch is installed once and the other libraries' pins stay out of it.
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv-field/.installed: tests/field/requirements.txt .venv/.installed-dev
	$(PYTHON) -m venv .venv-field
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$(.venv-field/bin/python $(SITE))/base.pth"
	.venv-field/bin/pip install --quiet --requirement $<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
