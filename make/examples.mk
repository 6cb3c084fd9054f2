.PHONY: swingup

# The published swing-up setting, for six seeds. A run that was stopped carries on from its checkpoint.
RUNS ?= runs
swingup: $(VENV)/.dev
	for seed in 111 112 113 114 115 116; do \
		out=$(RUNS)/swingup-$$seed; \
		$(BIN)/python examples/evolve.py swingup -n 8 -t 4 -e 1 --sigma_init 1.0 -s $$seed --out $$out \
			$$(test -f $$out/checkpoint.npz && echo --resume) || exit; \
	done
