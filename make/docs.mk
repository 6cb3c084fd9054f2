.PHONY: docs

# Builds the manual into build/site. A broken link or a page that the navigation lacks is an error.
docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build --strict

$(VENV)/.docs: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --group docs
	touch $@
