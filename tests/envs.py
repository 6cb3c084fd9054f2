"""Envs for tests. Workers import this module."""

import functools
import os
import pickle
import zlib
from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import envherd


class Scripted(gym.Env):
    """Observes (its index, its episode, its step), and does what it is told at chosen moments.

    `on` maps "init", "reset", "close" or a step's number to a function. These run in the first life of a
    worker only, unless `always` is set.
    """

    observation_space = spaces.Box(-1, 1e6, (3,), np.float32)
    action_space = spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}
    render_mode = "rgb_array"

    def __init__(self, on=None, length=1000, always=False):
        info = envherd.worker_info()
        self.index = (info and info.env_index) or 0
        self.on = (on or {}) if always or not (info and info.restarts) else {}
        self.length, self.episode, self.time, self.steps, self.seeds, self.level = length, -1, 0, 0, [], 0
        self._act("init")

    def _act(self, moment):
        if moment in self.on:
            self.on[moment]()

    def _observe(self):
        return np.array([self.index, self.episode, self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._act("reset")
        self.episode, self.time = self.episode + 1, 0
        self.seeds.append(seed)
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        self._act(self.steps)
        self.time += 1
        return self._observe(), 1.0, self.time >= self.length, False, {}

    def render(self):
        return np.full((2, 2, 3), self.index, np.uint8)

    def close(self):
        self._act("close")

    def run(self, function):
        return function()

    def pid(self):
        return os.getpid()


def scripted(count, special=None, **common):
    """Factories of `count` Scripted envs. `special` maps an env's index to its `on`."""
    return [functools.partial(Scripted, **{"on": (special or {}).get(env), **common}) for env in range(count)]


def zeros(envs):
    return np.zeros(envs.num_envs, np.int64)


class Words(gym.Space):
    """A custom space."""

    def sample(self, mask=None, probability=None):
        return frozenset(self.np_random.integers(0, 9, 3).tolist())

    def contains(self, x):
        return isinstance(x, frozenset)

    def __eq__(self, other):
        return isinstance(other, Words)


class Random(gym.Env):
    """Samples its spaces. Its reward is a checksum of the action's types and values."""

    def __init__(self, observation_space, action_space, infos=True):
        self.observation_space, self.action_space = deepcopy(observation_space), action_space
        self.infos = infos

    def _info(self):
        if not self.infos:
            return {}
        rng = self.np_random
        info = {"float": rng.random(), "int": int(rng.integers(99)), "f32": np.float32(rng.random())}
        if self.infos == "regular":
            return {**info, "flag": bool(rng.integers(2)), "array": rng.random((2, 2))}
        extras = {
            "text": "t" * int(rng.integers(3)),
            "array": rng.integers(0, 9, 3).astype(np.int16),
            "nested": {"a": rng.random(), "deep": {"b": np.int32(rng.integers(9))}},
            "np_flag": np.bool_(rng.integers(2)),
            "list": [1, rng.random()],
            "none": None,
        }
        return {key: value for key, value in {**info, **extras}.items() if rng.random() < 0.35}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {**self._info(), **(options or {})}

    def step(self, action):
        reward = zlib.crc32(pickle.dumps(repr(action))) % 1000 + self.np_random.random()
        terminated, truncated = (bool(flag) for flag in self.np_random.random(2) < 0.15)
        return self.observation_space.sample(), reward, terminated, truncated, self._info()
