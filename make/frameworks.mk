# RLlib and Sample Factory each pin their own Gymnasium. The `collector` benchmark includes whichever is installed.
.PHONY: bench-frameworks

bench-frameworks: .venv-rllib/.ready .venv-sample_factory/.ready
	$(MAKE) bench ONLY=collector

.venv-rllib/.ready: PACKAGES = "ray[rllib]" "gymnasium[mujoco]" ale-py opencv-python-headless psutil
.venv-sample_factory/.ready: PACKAGES = sample-factory mujoco imageio ale-py
.venv-rllib/.ready .venv-sample_factory/.ready: make/frameworks.mk
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile "$(TORCH)" $(PACKAGES)
	touch $@
