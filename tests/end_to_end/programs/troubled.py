"""Steps a slow env, a leaking one, and one that hangs once the file that the argument names exists."""

import functools
import os
import sys
import time

from gymnasium.envs.classic_control import CartPoleEnv

import envherd


class Troubled(CartPoleEnv):
    def __init__(self, index):
        super().__init__()
        self.index, self.kept = index, []

    def step(self, action):
        time.sleep(0.03 if self.index == 5 else 0.001)
        self.kept.append(b"x" * 600_000 * (self.index == 9))
        if self.index == 14 and os.path.exists(sys.argv[1]):
            time.sleep(1000)
        return super().step(action)


with envherd.VectorEnv([functools.partial(Troubled, index) for index in range(16)], num_workers=4) as envs:
    envs.reset(seed=0)
    print("running", flush=True)
    while True:
        envs.step([0] * 16)
