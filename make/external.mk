# ExternalEnv against a real Python 3.8, with the packages of its time.
OLD_VENV ?= .venv-old
OLD_ROBOTS_VENV ?= .venv-old-robots
OLD_CREATE = $(MICROMAMBA) create --yes --quiet --override-channels --channel conda-forge python=3.8 pip
OLD_PIP = $(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check
# The packages are not compiled as they are installed, so each module that is used must be at its first import.
OLD_PYTEST = env -u PYTHONDONTWRITEBYTECODE ENVHERD_OLD_PYTHON=$(abspath $(OLD_VENV)) $(BIN)/pytest

.PHONY: test-external test-external-robots

test-external: $(VENV)/.dev $(OLD_VENV)/.ready
	$(OLD_PYTEST) -n $(JOBS) tests/external/test_old_python.py

test-external-robots: $(VENV)/.dev $(OLD_VENV)/.ready $(OLD_ROBOTS_VENV)/.ready
	ENVHERD_ROBOTS_PYTHON=$(abspath $(OLD_ROBOTS_VENV)) $(OLD_PYTEST) tests/external/test_robots.py

# The folders gym-0.* hold other releases of gym, which a test puts in front with PYTHONPATH.
$(OLD_VENV)/.ready: make/external.mk
	test -x $(@D)/bin/python || $(OLD_CREATE) --prefix $(abspath $(@D))
	$(OLD_PIP) gym==0.23.1 numpy==1.23.5 procgen==0.10.7 gym-minigrid==1.0.3 pygame==2.1.0
	for version in 0.17.3 0.25.2 0.26.2; do $(OLD_PIP) --no-deps --upgrade --target $(@D)/gym-$$version gym==$$version; done
	touch $@

$(OLD_ROBOTS_VENV)/.ready: make/external.mk
	test -x $(@D)/bin/python || $(OLD_CREATE) --prefix $(abspath $(@D))
	$(OLD_PIP) numpy==1.23.5 robosuite==1.4.1 mujoco==2.3.7
	touch $@
