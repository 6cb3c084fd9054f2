# Several simulators hold MuJoCo and Gymnasium back, so their tests have an environment of their own.
SIMULATORS_VENV ?= .venv-simulators

.PHONY: test-simulators

test-simulators: $(SIMULATORS_VENV)/.ready
	$(SIMULATORS_VENV)/bin/python -m pytest $(or $(TESTS),tests/simulators)

$(SIMULATORS_VENV)/.ready: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet --editable . --group simulators
	touch $@
