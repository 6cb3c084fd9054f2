"""Training ends with the same weights, however often its workers are killed and its job is stopped and resumed."""

import os
import pickle
import random
import subprocess
import sys

import pytest
from doomed_envs import ENVS, STEPS, episode_length

pytest.importorskip("torch")

import training_runs

pytestmark = pytest.mark.slow

SOAK = "ENVHERD_SOAK" in os.environ
UPDATES = 24 if SOAK else 4
KILLS = 20 if SOAK else 3
RESUMES = 3 if SOAK else 1


def train(name, folder, updates, num_workers):
    """Only the long form pays for a new interpreter each time."""
    folder.mkdir(exist_ok=True)
    if SOAK:
        command = [sys.executable, training_runs.__file__, name, folder, str(updates), str(num_workers)]
        subprocess.run(command, check=True, timeout=600)
    else:
        getattr(training_runs, name)(folder, updates, num_workers)
    return pickle.loads((folder / "checkpoint.pkl").read_bytes())


def plan_kills(rng):
    """The env that dies, by step. A third of the kills come in an episode's first step, and a third in its last."""
    kills = {}
    while len(kills) < KILLS:
        env = rng.randrange(ENVS)
        length = episode_length(env)
        start = length * rng.randrange(1, UPDATES * STEPS // length)
        kills[start + (0, length - 1, rng.randrange(length))[len(kills) % 3]] = env
    return kills


@pytest.mark.soak
@pytest.mark.timeout(1800 if SOAK else 240)
@pytest.mark.parametrize("name", ["ppo", "gru"])
def test_kills_and_resumes_leave_the_weights_as_they_would_have_been(name, tmp_path):
    if name == "ppo":
        pytest.importorskip("stable_baselines3")
    rng = random.Random(int(os.environ.get("ENVHERD_SEED", "0")))
    unbroken = train(name, tmp_path / "unbroken", UPDATES, num_workers=2)

    folder = tmp_path / "broken"
    folder.mkdir()
    for step, env in plan_kills(rng).items():
        (folder / f"kill-{env}-{step}").touch()
    stops = [*sorted(rng.sample(range(1, UPDATES), RESUMES)), UPDATES]
    parts = [train(name, folder, stop, num_workers=2 - part % 2) for part, stop in enumerate(stops)]

    assert not list(folder.glob("kill-*"))
    assert parts[-1]["recoveries"] == [True] * KILLS
    for key, weights in unbroken["weights"].items():
        assert parts[-1]["weights"][key].numpy().tobytes() == weights.numpy().tobytes(), key
        assert not parts[0]["weights"][key].equal(weights), f"{key} has learnt nothing since the first stop"
