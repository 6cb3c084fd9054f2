"""robosuite on a MuJoCo of its own, and the other checks that are too slow for CI: `make test-external-robots`."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from cli_support import envherd_json
from external.far import directly
from external_support import FAR, assert_plays_as_directly, assert_runs_in_each_front_end
from gymnasium import spaces
from support import ROOT

import envherd

OLD = os.environ.get("ENVHERD_OLD_PYTHON")
ROBOTS = os.environ.get("ENVHERD_ROBOTS_PYTHON")
STATE = spaces.Box(-np.inf, np.inf, (32,), np.float64)

pytestmark = [pytest.mark.skipif(not ROBOTS, reason="run by `make test-external-robots`"), pytest.mark.timeout(600)]


def lift():
    observed = spaces.Dict({"robot0_proprio-state": STATE})
    actions = spaces.Box(-1, 1, (7,))
    return envherd.ExternalEnv(
        entry_point="directly:lift", python=ROBOTS, cwd=FAR, observation_space=observed, action_space=actions
    )


def lift_state():
    return gymnasium.wrappers.TransformObservation(lift(), lambda seen: seen["robot0_proprio-state"], STATE)


def minigrid():
    env = envherd.ExternalEnv(directly.MINIGRID, python=OLD)
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen["image"], env.observation_space["image"])


def test_robosuite_gives_the_same_bytes():
    with lift() as env:
        assert assert_plays_as_directly(env, ROBOTS, "robosuite", directly.torques, 30) == 2


def test_robosuite_runs_in_each_front_end():
    assert_runs_in_each_front_end(lift_state, np.full(7, 0.5, np.float32))


def test_the_old_minigrid_runs_in_each_front_end():
    assert_runs_in_each_front_end(lambda: gymnasium.wrappers.FlattenObservation(minigrid()), 0)


def test_the_command_line_measures_an_old_env():
    found = envherd_json("bench", "CartPole-v1", "--python", OLD, "-n", 2, "--rounds", 1, "--seconds", 0.05)
    assert all(row["rate"] for row in found["results"][0]["rows"])


def test_the_procgen_example_trains():
    command = [sys.executable, ROOT / "examples" / "procgen_ppo.py", "--python", OLD, "--steps", "512", "--envs", "2"]
    assert "Trained for 512 steps" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
