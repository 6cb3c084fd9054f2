"""The example's MT10 and gym-pusht as one suite. As a program, it evaluates the pickled tasks that it is given."""

import functools
import pickle
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import envherd

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import evaluate_suite

EPISODES = 4


class WithSuccess(gym.Wrapper):
    """Under Meta-World's key. A tenth of the block in the goal is enough here, so that some episodes succeed."""

    def step(self, action):
        *results, info = self.env.step(action)
        return *results, {**info, "success": info["coverage"] > 0.1}


def make_pusht():
    return WithSuccess(gym.make("gym_pusht:gym_pusht/PushT-v0", max_episode_steps=60))


def make_tasks():
    return {"pusht": make_pusht, **evaluate_suite.make_tasks()}


def act(observations, episodes):
    if episodes.task == "pusht":
        return observations[:, 2:4].astype(np.float32)  # make for the block
    return evaluate_suite.act(observations, episodes)


evaluate = functools.partial(envherd.evaluate_policy, episodes=EPISODES, success="success", policy_id="scripted")

if __name__ == "__main__":
    evaluate(act, pickle.loads(Path(sys.argv[1]).read_bytes()), out=sys.argv[2], num_envs=2)
