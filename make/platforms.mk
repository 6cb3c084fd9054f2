# The suite on other platforms and Pythons: see docs/platforms.md. TESTS= narrows any of these targets.
.PHONY: test-portable test-windows test-all test-oldest test-newest lint-workflows

CONDA_CREATE = $(MICROMAMBA) create --quiet --yes --channel conda-forge
# The project's dependencies as `name>=version`, one a line.
DEPENDENCIES = sed -n '/^dependencies = \[/,/^]/s/^ *"\(.*\)",$$/\1/p' pyproject.toml

# What depends on how workers start, share memory, fail and end.
PORTABLE_TESTS = $(foreach name,starting running ending restarts vector_contract vector_shortcuts,$(wildcard tests/*/test_$(name).py))

test-portable: $(VENV)/.dev bytecode
	ENVHERD_PORTABLE=1 $(if $(TESTS),$(BIN)/pytest -n $(JOBS) $(TESTS),$(RUN_TESTS) $(PORTABLE_TESTS))

# A real CPython for Windows, under Wine. Wine fails on a stdin or stdout that is a plain file, hence the pipes.
WINDOWS := .venv-windows
WINDOWS_PACKAGES := $(WINDOWS)/python/Lib/site-packages
WINDOWS_PYTHON := 3.11
# Debian's Wine has no preloader, so a randomly placed heap can take an address that a new process needs.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)
# Without winedevice.exe, which every `stat` would ask for a volume's serial number, imports take a third less time.
WINE = env -u PYTHONDONTWRITEBYTECODE WINEPREFIX="$(CURDIR)/$(WINDOWS)/prefix" WINEDEBUG=-all \
	WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe,winedevice.exe=" $(FIXED_ADDRESSES) wine

# On a busy machine, Wine takes 5 to 20 seconds to start each worker, hence the longer limit.
WINDOWS_PYTEST = set -o pipefail; true | $(WINE) $(WINDOWS)/python/python.exe -m pytest --timeout 300

test-windows: SHELL := bash
test-windows: $(WINDOWS)/.ready
	$(WINDOWS_PYTEST) -n $(JOBS) $(or $(TESTS),-m "not crowd") 2>&1 | cat
	$(if $(TESTS),,$(WINDOWS_PYTEST) -m crowd tests/runtime/system/test_windows.py 2>&1 | cat)

# Newer Typers need pydantic, whose DLL does not load under Wine 8.
$(WINDOWS)/.ready: pyproject.toml make/platforms.mk | $(VENV)/.core
	rm -rf $(WINDOWS)
	CONDA_OVERRIDE_WIN=10 $(CONDA_CREATE) --prefix ./$(WINDOWS)/python --platform win-64 python=$(WINDOWS_PYTHON)
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $(WINDOWS_PACKAGES) \
		--platform win_amd64 --python-version $(WINDOWS_PYTHON) --only-binary=:all: \
		$$($(DEPENDENCIES)) "numpy<2" "typer<0.17" colorama --group core-test
	echo ../../../../src > $(WINDOWS_PACKAGES)/envherd.pth
	$(WINE) wineboot --init
	touch $@

test-all: test-oldest test-newest

test-oldest test-newest: test-%: .venv-%/.ready
	.venv-$*/bin/python -m pytest -n $(JOBS) $(TESTS)

.venv-oldest/.ready: CONDA_PYTHON = python=3.10
.venv-oldest/.ready: PINS = $$($(DEPENDENCIES) | sed 's/>=/==/')
.venv-newest/.ready: CONDA_PYTHON = python
.venv-oldest/.ready .venv-newest/.ready: pyproject.toml make/platforms.mk
	rm -rf $(@D)
	$(CONDA_CREATE) --prefix ./$(@D) $(CONDA_PYTHON) "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet --editable . --group core-test $(PINS)
	touch $@

lint-workflows: .venv-actionlint/bin/actionlint
	PATH="$(CURDIR)/$(<D):$$PATH" actionlint

.venv-actionlint/bin/actionlint:
	$(CONDA_CREATE) --prefix ./.venv-actionlint actionlint shellcheck
