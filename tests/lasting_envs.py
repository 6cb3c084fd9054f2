"""Envs and wrappers with state that outlives an episode. Workers import this module."""

import functools
import os
import random
import time
import types

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Drift(gym.Env):
    """Short episodes that depend on its own generator, the global ones, `pull`, its task and every action."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self):
        self.pull = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task = (options or {}).pop("task", 0)
        self.left = int(self.np_random.integers(3, 9))
        self.place = self.np_random.normal()
        return np.array([self.place, self.task]), {"left": self.left}

    def step(self, action):
        self.left -= 1
        self.place += self.pull * action + np.random.random() + random.random()
        return np.array([self.place, self.task]), self.place, self.left == 0, False, {"left": self.left}

    def set_pull(self, pull):
        if pull < 0:
            raise ValueError("a pull cannot be negative")
        self.pull = pull
        return pull

    def advice(self):
        return int(self.np_random.integers(3))


class Curriculum(gym.Wrapper):
    """Its level rises every 20 steps, and shows only from the next episode on."""

    def __init__(self, env):
        super().__init__(env)
        self.total_steps = 0
        self.bonuses = []

    def reset(self, **arguments):
        self.bonus = self.total_steps // 20 + sum(self.bonuses)
        return super().reset(**arguments)

    def step(self, action):
        self.total_steps += 1
        observation, reward, *rest = super().step(action)
        return observation, reward + self.bonus, *rest

    def add_bonus(self, bonus):
        self.bonuses.append(bonus)


class Hidden(gym.Wrapper):
    """Counts episodes in an object that is no plain value, and shows the count through a property."""

    def __init__(self, env):
        super().__init__(env)
        self._counter = iter(range(10**9))
        self._last = -1

    @property
    def progress(self):
        return self._last

    @progress.setter
    def progress(self, last):
        self._counter = iter(range(last + 1, 10**9))
        self._last = last

    @property
    def fixed(self):
        return 3

    def reset(self, **arguments):
        self._last = next(self._counter)
        observation, info = super().reset(**arguments)
        return observation + self._last, info


class OfOneProcess(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.owner = os.getpid(), time.time()


class Heavy(gym.Wrapper):
    """Takes 200 MB when it is told to, until its process ends."""

    def swell(self):
        _ballast(200_000_000)


@functools.cache
def _ballast(size):
    return np.ones(size, np.uint8)


class InnerGenerator(Drift):
    """As shimmy's envs do, it keeps its generator inside the simulator."""

    def __init__(self):
        super().__init__()
        self.simulator = types.SimpleNamespace(random=np.random.default_rng())

    @property
    def np_random(self):
        return self.simulator.random

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.simulator.random = np.random.default_rng(seed)
        return super().reset(options=options)


def stacked(*wrappers, env=Drift):
    def make():
        made = env()
        for wrapper in wrappers:
            made = wrapper(made)
        return made

    return make


NORMALIZED = gym.wrappers.RecordEpisodeStatistics, gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward
