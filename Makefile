# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := setup.py $(wildcard cylos/*.pyx cylos/kernels/*.* cylos/kernels/*/*)

.PHONY: build demo test test-peers test-cuda lint compare cliffs charts bench clean
.PRECIOUS: .venv/.group-%

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"

.venv/.group-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

# An editable install, which compiles the kernels into cylos/.
.venv/.built: $(SOURCES) .venv/.group-build
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

build: .venv/.built

demo: build .venv/.group-demo
	$(BIN)/python examples/digits.py

test: build .venv/.group-test
	$(BIN)/python -m pytest -n auto --ignore tests/peers --ignore tests/gpu $(ARGS)

test-peers: build .venv/.group-peers
	$(BIN)/python -m pytest -n auto tests/peers $(ARGS)

# The GPU path, checked without a GPU. Needs g++.
test-cuda: build .venv/.group-nvrtc
	$(BIN)/python -m pytest -n auto --backend cuda-on-host tests/conformance tests/gpu $(ARGS)

lint: .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint cylos/*.pyx cylos/kernels/*.pxi cylos/kernels/*/*.pxi
	$(BIN)/mypy

compare: build .venv/.group-peers
	$(BIN)/python -m benchmarks.compare $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.linear)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.autograd)

cliffs: build .venv/.group-test
	$(BIN)/python -m benchmarks.cliffs $(ARGS)

charts: build .venv/.group-charts
	$(BIN)/python tools/draw_charts.py

bench: .venv/.group-bench
	$(BIN)/asv machine --yes
	$(BIN)/asv run $(ARGS)

clean:
	rm -rf .asv .venv build dist cylos.egg-info cylos/*.so
