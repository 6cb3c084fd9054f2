# ML-Agents needs Python 3.10.1 to 3.10.12 and NumPy 1.23, so its tests have environments of their own.
UNITY_VENV ?= .venv-unity
TRAINER_VENV ?= .venv-unity-trainer
UNITY_CREATE = $(MICROMAMBA) create --yes --quiet --override-channels --channel conda-forge python=3.10.12 pip
UNITY_PYTEST = -m pytest -p no:cacheprovider tests/unity

.PHONY: test-unity test-unity-envs

# Everything, with the real trainer.
test-unity: $(TRAINER_VENV)/.ready
	$(TRAINER_VENV)/bin/python -m compileall -q src
	$(TRAINER_VENV)/bin/python $(UNITY_PYTEST)

# Everything but the trainer, and so without torch.
test-unity-envs: $(UNITY_VENV)/.ready
	$(UNITY_VENV)/bin/python -m compileall -q src
	$(UNITY_VENV)/bin/python $(UNITY_PYTEST) --ignore tests/unity/test_trainer.py

$(UNITY_VENV)/.ready: pyproject.toml
	test -x $(@D)/bin/python || $(UNITY_CREATE) --prefix $(abspath $(@D))
	$(@D)/bin/python -m pip install --quiet --editable ".[unity]" pytest pytest-timeout
	touch $@

# conda-forge's CPU build of torch is a download of 80 MB, where PyPI's is several GB.
$(TRAINER_VENV)/.ready: pyproject.toml
	test -x $(@D)/bin/python || $(UNITY_CREATE) --prefix $(abspath $(@D)) \
		numpy=1.23.5 "pytorch=2.8=cpu_generic*" "setuptools<81"
	$(@D)/bin/python -m pip install --quiet --editable ".[unity-learn]" pytest pytest-timeout
	touch $@
