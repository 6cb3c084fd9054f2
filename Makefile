PYTHON ?= python3
VENV ?= .venv
MICROMAMBA ?= micromamba
BIN := $(VENV)/bin
# The version that the suite is run with. To save a large download, point pip at a CPU build of it.
TORCH ?= torch==2.13.0
# More than the cores, because many tests mostly wait.
JOBS ?= 3
RUN_TESTS = $(BIN)/python tests/run.py --jobs $(JOBS)

.PHONY: demo test test-slow lint bench soak bytecode

demo: $(VENV)/.core bytecode
	$(BIN)/envherd bench CartPole-v1

test: $(VENV)/.dev bytecode
	$(RUN_TESTS) --marks "not slow" tests

test-slow: $(VENV)/.dev bytecode
	$(RUN_TESTS) --marks slow tests

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	printf '%s\n' linux darwin win32 | xargs -P 3 -I{} $(BIN)/mypy --platform {} --cache-dir .mypy_cache/{}

bench: $(VENV)/.bench bytecode
	$(BIN)/python benchmarks/run.py $(ONLY)

soak: $(VENV)/.dev bytecode
	ENVHERD_SOAK=1 $(BIN)/pytest -s -m soak

# An editable install is not compiled. Under PYTHONDONTWRITEBYTECODE, every new process would then compile envherd anew,
# and each worker of a test the envs that tests share.
bytecode: $(VENV)/.core
	$(BIN)/python -m compileall -q src tests/*.py

$(VENV)/.core: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[examples,pettingzoo,ray]" --group test --group lint
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet "$(TORCH)" --group bench
	touch $@

include make/*.mk
