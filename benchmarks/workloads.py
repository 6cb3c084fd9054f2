"""The envs that the vector benchmarks step."""

import math
import random
import time
from collections import deque

import gymnasium as gym
import numpy as np


def cartpole():
    return gym.make("CartPole-v1")


def half_cheetah():
    import mujoco

    mujoco.set_mju_user_warning(lambda _: None)  # or it prints, and writes a log file, for each env
    return gym.make("HalfCheetah-v5")


def pong():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    frames = gym.wrappers.AtariPreprocessing(gym.make("PongNoFrameskip-v4"))
    return gym.wrappers.FrameStackObservation(frames, 4)


class Camera(gym.Env):
    """Costs almost nothing but its 240x320x3 observation."""

    observation_space = gym.spaces.Box(0, 255, (240, 320, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.picture = np.random.default_rng(0).integers(256, size=self.observation_space.shape, dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.picture, {}

    def step(self, action):
        self.picture[0, 0, 0] = action
        return self.picture, 0.0, False, False, {}


class Sleeper(gym.Env):
    """Waits for something outside: 5 ms a step, or a log-normal time (sigma 1) with that mean."""

    observation_space = gym.spaces.Box(0, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, heavy_tailed=False):
        self.heavy_tailed = heavy_tailed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        time.sleep(0.005 * (self.np_random.lognormal(-0.5, 1) if self.heavy_tailed else 1))
        return np.zeros(4, np.float32), 0.0, False, False, {}


class Masked(gym.Env):
    """Computes for 50 microseconds a step, and has an action mask."""

    observation_space = gym.spaces.Box(0, 1, (4,))
    action_space = gym.spaces.Discrete(4)
    metadata = {"envherd_pack": True}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        end, self.time = time.perf_counter() + 50e-6, self.time + 1
        while time.perf_counter() < end:
            pass
        return np.zeros(4, np.float32), 0.0, self.time == 100, False, {}

    def action_masks(self):
        return np.arange(4) != self.time % 4


class SlowReset(Sleeper):
    """Waits 1 ms a step and 200 ms a reset. Its episodes last 20 to 200 steps."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.left = self.np_random.integers(20, 201)
        time.sleep(0.2)
        return result

    def step(self, action):
        time.sleep(0.001)
        self.left -= 1
        return np.zeros(4, np.float32), 0.0, self.left == 0, False, {}


class Forager(gym.Env):
    """A first env, in plain Python: a walk on a grid, after berries that the global `random` puts down."""

    observation_space = gym.spaces.Box(0, 2, (100,), np.float32)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 55
        self.berries = set(random.sample(range(100), 12))
        self.picked = 0
        self.time = 0
        return self._view(), {}

    def step(self, action):
        self.place = (self.place + (1, -1, 10, -10)[action]) % 100
        self.time += 1
        found = self.place in self.berries
        if found:
            self.picked += 1
            self.berries.remove(self.place)
            self.berries.add(random.randrange(100))
        return self._view(), float(found), False, self.time == 150, {"picked": self.picked}

    def _view(self):
        view = np.zeros(100, np.float32)
        view[list(self.berries)] = 1
        view[self.place] = 2
        return view


class Warehouse(gym.Env):
    """A business simulation: it orders stock for 24 shelves, against a demand from NumPy's global generator.

    Its infos have a word and a dict.
    """

    observation_space = gym.spaces.Box(0, np.inf, (48,), np.float32)
    action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shelves = [{"stock": 20, "sold": deque([0], maxlen=7)} for _ in range(24)]
        self.day = 0
        return self._view(), {}

    def step(self, action):
        self.day += 1
        income = 0.0
        costs = {"orders": 0.0, "storage": 0.0}
        for shelf, wanted in zip(self.shelves, np.random.poisson(4, len(self.shelves)).tolist(), strict=True):
            ordered = max(0, 5 * int(action) - shelf["stock"])
            sold = min(wanted, shelf["stock"] + ordered)
            shelf["stock"] += ordered - sold
            shelf["sold"].append(sold)
            income += 3 * sold
            costs["orders"] += 2 * ordered
            costs["storage"] += 0.1 * shelf["stock"]
        info = {"season": "high" if self.day > 300 else "low", "costs": costs}
        return self._view(), income - sum(costs.values()), False, self.day == 365, info

    def _view(self):
        rows = [(shelf["stock"], sum(shelf["sold"]) / len(shelf["sold"])) for shelf in self.shelves]
        return np.array(rows, np.float32).ravel()


class Waiting(gym.Env):
    """Its steps' times are log-normal, with the mean `step` and the given `sigma`."""

    action_space = gym.spaces.Box(-1, 1, (4,), np.float32)

    def __init__(self, step, sigma=0.0, reset=0.0, shortest=200, longest=200, image=(3, 84, 84)):
        self.observation_space = gym.spaces.Box(0, 255, image, np.uint8)
        self._median_step = step / math.exp(sigma**2 / 2)
        self._sigma = sigma
        self._reset_seconds = reset
        self._lengths = shortest, longest

    def _image(self):
        return np.full(self.observation_space.shape, self._remaining % 256, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._remaining = self.np_random.integers(*self._lengths, endpoint=True)
        time.sleep(self._reset_seconds)
        return self._image(), {}

    def step(self, action):
        self._remaining -= 1
        time.sleep(self._median_step * math.exp(self._sigma * self.np_random.standard_normal()))
        return self._image(), 1.0, False, bool(self._remaining == 0), {}
