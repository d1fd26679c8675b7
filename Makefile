# Every target sets up what it needs in .venv.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
STAGE := build/wheel
GENERATED := $(addprefix build/generated/,constants.pxi formulas.pxi inlined.pxi operators.pxi)
SOURCES := setup.py $(wildcard cylos/*.pyx cylos/cpu/kernels/*/*) $(GENERATED)
LEVEL ?= $(shell $(BIN)/python -c "from cylos.cpu._backend import SIMD_LEVEL as it; print(it)")
MODULES ?= _formulas
STRESSES := stress-peers stress-load stress-accuracy stress-toolchains
STRESSES += stress-wine stress-installs stress-floors stress-newest
COMPARISONS := steps interrupts linear autograd drop_ins segmentation language_models threads
RECORDED := --rounds 3 --json benchmarks/results.json

.PHONY: build tools quick generated demo test test-peers test-cuda stress $(STRESSES)
.PHONY: lint docs compare cliffs charts bench wheel clean
.PRECIOUS: .venv/.group-%

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"

.venv/.group-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --group $*
	touch $@

# These keep their dates unless they change, so most edits of the Python rebuild nothing.
$(GENERATED) &: $(shell find cylos -name '*.py') | .venv/.group-build
	$(BIN)/python tools/generate_cython.py $(@D)

# An editable install, which compiles the kernels into cylos/.
.venv/.built: $(SOURCES) .venv/.group-build
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

build: .venv/.built

# All that the checks need, from one run of pip.
CHECKS := lint docs demo test peers cuda
tools: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile $(CHECKS:%=--group %)
	touch $(CHECKS:%=.venv/.group-%)

# After a formula's edit: `make quick K=huber_loss`. After a driver's, add MODULES=_kernels.
quick: .venv/.group-build .venv/.group-test
	CYLOS_MODULES="$(MODULES:%=%_$(LEVEL))" $(BIN)/python setup.py --quiet build_ext --inplace --force
	CYLOS_SIMD=$(LEVEL) $(BIN)/python -m pytest -n auto tests/conformance -k "$(K)"

generated: build .venv/.group-peers
	$(BIN)/python tools/write_catalogue.py > docs/catalogue.md
	$(BIN)/python tools/write_torch_stub.py > cylos/torch/__init__.pyi
	$(BIN)/python -m pytest --quiet --rewrite-snapshots -k signatures \
		tests/test_interface.py tests/peers/torch_ops/test_released.py

demo: build .venv/.group-demo
	$(BIN)/python examples/digits.py

test: build .venv/.group-test
	$(BIN)/python -m pytest -n auto --ignore tests/peers --ignore tests/gpu $(ARGS)

test-peers: build .venv/.group-peers
	$(BIN)/python -m pytest -n auto tests/peers $(ARGS)

# The GPU path, checked without a GPU. Needs g++.
test-cuda: build .venv/.group-cuda
	$(BIN)/python -m pytest -n auto --backend cuda-on-host tests/conformance tests/gpu $(ARGS)

# Hours. docs/reliability.md has what each part needs, and what it checks.
stress: $(STRESSES)

stress-peers: build .venv/.group-peers
	$(BIN)/python -m pytest -n auto -m slow tests/peers $(ARGS)

stress-load: build .venv/.group-test
	$(BIN)/python -m pytest -s stress $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.scaling)

stress-accuracy: build .venv/.group-peers
	$(BIN)/python -m stress.accuracy $(ARGS)

stress-toolchains: build .venv/.group-test
	$(BIN)/python -m stress.toolchains $(ARGS)

stress-installs: | $(BIN)/python
	$(BIN)/python -m stress.installs $(ARGS)

stress-wine: | $(BIN)/python
	$(BIN)/python -m stress.wine $(ARGS)

stress-floors: wheel
	$(STAGE)/bin/python -m stress.extras oldest $(ARGS)

# New releases drop old Pythons.
stress-newest:
	$(MAKE) wheel PYTHON=$(NEWEST_PYTHON)
	$(STAGE)/bin/python -m stress.extras newest $(ARGS)

lint: .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint cylos/*.pyx cylos/cpu/kernels/*/*.pxi \
		stress/accuracy/*.pyx stress/accuracy/*.pxi
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The sources are the whole checkout, so that the pages' links are the same as in plain Markdown.
docs: build .venv/.group-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

# With ARGS=--record, this and `cliffs` write their tables into the docs.
compare: build .venv/.group-peers
ifeq ($(ARGS),--record)
	$(BIN)/python -m benchmarks.compare $(RECORDED)
	$(BIN)/python -m benchmarks.compare $(RECORDED) --headlines --runs 3
	for name in $(COMPARISONS); do $(BIN)/python -m benchmarks.$$name --record || exit; done
	$(MAKE) charts
else
	$(BIN)/python -m benchmarks.compare $(ARGS)
	$(if $(ARGS),,for name in $(COMPARISONS); do $(BIN)/python -m benchmarks.$$name || exit; done)
endif

cliffs: build .venv/.group-test
	$(BIN)/python -m benchmarks.cliffs $(ARGS)

charts: build .venv/.group-charts
	$(BIN)/python -m benchmarks.report --record
	$(BIN)/python -m tools.draw_charts

bench: .venv/.group-bench
	$(BIN)/asv machine --yes
	$(BIN)/asv run $(ARGS)

# An sdist, and a manylinux wheel built from it. The environment is new each time, so that the
# wheel is for PYTHON. setuptools would add the files that an old egg-info lists to the sdist.
wheel:
	rm -rf $(STAGE) cylos.egg-info
	$(PYTHON) -m venv $(STAGE)
	$(STAGE)/bin/python -m pip install --quiet "pip>=25.1"
	$(STAGE)/bin/python -m pip install --quiet --group wheel
	$(STAGE)/bin/pyproject-build --outdir $(STAGE)/dist
	PATH="$(CURDIR)/$(STAGE)/bin:$$PATH" auditwheel repair --wheel-dir dist $(STAGE)/dist/*.whl
	cp $(STAGE)/dist/*.tar.gz dist

clean:
	rm -rf .asv .venv build dist cylos.egg-info cylos/*.so
