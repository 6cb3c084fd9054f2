# Several simulators hold MuJoCo back, so their tests have an environment of their own.
SIMULATORS_VENV ?= .venv-simulators
# Each simulator's tests stay in one pytest worker, where they share a reference run.
SIMULATOR_TESTS = ENVHERD_SIMULATORS=1 $(SIMULATORS_VENV)/bin/python -m pytest -n $(JOBS) --dist loadgroup
QUICK_SIMULATORS := dm_control or mujoco_egl or gymnasium_robotics or minigrid

.PHONY: test-simulators test-simulators-quick

test-simulators: $(SIMULATORS_VENV)/.simulators
	$(SIMULATOR_TESTS) $(or $(TESTS),tests/simulators)

test-simulators-quick: $(SIMULATORS_VENV)/.quick-simulators
	$(SIMULATOR_TESTS) tests/simulators/test_simulators.py -k "$(QUICK_SIMULATORS)"

# Each of these is named after the dependency group that it installs.
$(SIMULATORS_VENV)/.simulators $(SIMULATORS_VENV)/.quick-simulators: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet --editable . --group $(patsubst .%,%,$(@F))
	touch $@
