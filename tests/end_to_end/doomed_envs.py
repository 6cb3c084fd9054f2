"""The envs of `training_runs`. They stand apart so that SB3's workers need not import torch."""

import contextlib
import os

import gymnasium as gym
import psutil

ENVS = 4
STEPS = 32  # of each env in an update


def episode_length(index):
    return 21 + 2 * index


class Doomed(gym.Wrapper):
    """Kills its process in step N of the whole run if there is a file kill-INDEX-N, which it removes."""

    def __init__(self, env, folder, index):
        super().__init__(env)
        self.prefix = os.path.join(folder, f"kill-{index}-")
        self.steps_taken = 0

    def step(self, action):
        result = super().step(action)
        with contextlib.suppress(FileNotFoundError):
            os.remove(f"{self.prefix}{self.steps_taken}")
            psutil.Process().kill()
        self.steps_taken += 1
        return result


def make_normalized(folder, index):
    env = gym.make("Pendulum-v1", max_episode_steps=episode_length(index))
    env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))
    return Doomed(env, folder, index)
