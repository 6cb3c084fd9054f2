"""An env that counts its episodes in places which no result shows."""

import collections
import logging
import random
import threading

import gymnasium
import numpy as np

COUNT = 0
LOG = logging.getLogger(__name__)


class Task:
    level = 0
    total = 0


class Slotted:
    __slots__ = ("count",)


class Hiding(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    reward_space = gymnasium.spaces.Box(0, 9, (2,))

    def __init__(self, everywhere=False):
        self.everywhere = everywhere
        self.task = Task()
        self.big = [0] * 5000
        self.mixed = {"count": 0, "function": len}
        self.slotted = Slotted()
        self.slotted.count = 0
        seen = collections.deque()
        self.closure = lambda: seen.append(1)
        self.stream = (each for each in range(9)) if everywhere else None
        self.steady = [threading.Lock(), {"a", "b"}, random.Random(0), np.random.default_rng(0), self.step, np.ones(9)]

    def reset(self, seed=None, options=None):
        global COUNT
        LOG.debug("reset")
        self.task.level += 1
        if self.everywhere:
            COUNT += 1
            Task.total += 1
            self.big[0] += 1
            self.mixed["count"] += 1
            self.slotted.count += 1
            self.closure()
        return 0, {}

    def step(self, action):
        return 0, np.float32([1, 2]), False, False, {}
