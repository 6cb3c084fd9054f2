# Tianshou, RL Zoo, TorchRL, skrl and Optuna hold other packages back, so their tests have an environment of their own.
RECIPES_VENV ?= .venv-trainers

.PHONY: test-trainers

test-trainers: $(RECIPES_VENV)/.ready
	$(RECIPES_VENV)/bin/python -m pytest $(or $(TESTS),tests/trainers)

$(RECIPES_VENV)/.ready: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1" "$(TORCH)"
	$(@D)/bin/python -m pip install --quiet "$(TORCH)" --editable ".[sb3,tianshou]" --group trainers
	touch $@
