"""An env for the Tianshou tests. It stands apart so that workers need not import Tianshou."""

import os
import sys
import time

import gymnasium as gym
import numpy as np


class Walk(gym.Env):
    observation_space = gym.spaces.Dict({"at": gym.spaces.Box(0, 99, (1,))})
    action_space = gym.spaces.Discrete(9)
    render_mode = "ansi"

    def __init__(self, gate):
        self.gate, self.stride = gate, 1

    def reset(self, *, seed=None, options=None):
        self.at = (options or {}).get("at", 0)
        return {"at": np.float32([self.at])}, {"pid": os.getpid(), "heavy": "tianshou" in sys.modules}

    def step(self, action):
        while self.gate and not os.path.exists(self.gate):
            time.sleep(0.01)
        self.at += int(action) * self.stride
        return {"at": np.float32([self.at])}, float(self.at), self.at >= 8, False, {}

    def set_stride(self, stride):
        self.stride = stride
        return stride

    def render(self):
        return f"at {self.at}"


def walks(*gates):
    """An env for each gate: a file that its steps wait for, or None."""
    return [lambda gate=gate: gym.Wrapper(Walk(gate)) for gate in gates]


class Cliff(gym.Wrapper):
    """Fails past 5. It has a `stride` of its own, on which any setter but Tianshou's would land."""

    stride = "the wrapper's"

    def step(self, action):
        result = super().step(action)
        if self.unwrapped.at > 5:
            raise RuntimeError(f"fell at {self.unwrapped.at}")
        return result


def cliff_walk():
    return Cliff(Walk(None))
