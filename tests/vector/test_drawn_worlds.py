"""A world that an env draws as it is built may show only long after a replay."""

import os

import gymnasium as gym
import numpy as np
import pytest
from support import kill

import envherd


class Goal(gym.Wrapper):
    def __init__(self, seed):
        super().__init__(gym.make("CartPole-v1"))
        self.pid = os.getpid()
        self.goal = np.random.default_rng(seed).random()


@pytest.mark.parametrize("seed", [None, 3])
def test_an_env_is_restored_only_with_the_world_that_it_had(seed, caplog):
    restarts = []
    options = {"recover": "replay", "max_restarts": 1, "on_restart": restarts.append}
    with envherd.VectorEnv([lambda: Goal(seed)], **options) as envs:
        envs.reset(seed=0)
        envs.step([0])
        state = envs.state_dict()
        envs.reset(seed=0)
        kill(envs.stats()[0].pid)
        envs.step([0])
        restored = envs.load_state_dict(state)[1]["restored"][0]
    assert bool(restarts[0].recovered) == restored == (seed is not None)
    assert ("'goal'" in caplog.text) == (seed is None)
