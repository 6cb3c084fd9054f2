"""Chooses the settings of examples/pensieve.py without its test traces: `python tune_pensieve.py TRAINING_TRACES`.

Each setting is trained on two thirds of the training traces, and scored on the other third.
"""

import contextlib
import io
import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import pensieve

GRID = {"POLICY_RATE": (1e-4, 3e-4), "LAST_ENTROPY_WEIGHT": (0.1, 0.01), "ROUGHNESS": (0.0, 0.3, 0.6)}
SEED = 100  # not one of those that the manual reports

traces = pensieve.read_traces(Path(sys.argv[1]))
held_out = traces[::3]
del traces[::3]
print(f"buffer-based: {pensieve.score(pensieve.buffer_based, held_out):.3f}")
for values in itertools.product(*GRID.values()):
    vars(pensieve).update(settings := dict(zip(GRID, values, strict=True)))  # the actors inherit these
    with contextlib.redirect_stdout(io.StringIO()):
        score = pensieve.train(traces, held_out, 2000, 4, SEED)[-1][1]
    print(f"{settings}: {score:.3f}", flush=True)
