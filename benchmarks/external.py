"""What it costs to run an env in another Python. Both sides are this Python, so the env is as fast in each."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterator

import gymnasium as gym
import harness
import numpy as np

DIRECT = "VectorEnv, directly"
EXTERNAL = "VectorEnv, ExternalEnv"
ASYNC = "AsyncVectorEnv, directly"


class Empty(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}


class Cameras(Empty):
    """A millisecond of processor time, and two images."""

    observation_space = gym.spaces.Dict({name: gym.spaces.Box(0, 255, (224, 224, 3), np.uint8) for name in "ab"})
    action_space = gym.spaces.Box(-1, 1, (7,))

    def step(self, action):
        end = time.thread_time() + 0.001
        while time.thread_time() < end:
            pass
        return super().step(action)


def run(quick: bool = False) -> Iterator[harness.Table]:
    # Here, because the far side loads this file too.
    import envherd
    from envherd._cli.rates import Meter

    seconds, rounds, count = (0.02, 1, 2) if quick else (0.3, 15, 8)
    for title, kind, baseline in ("A 1 ms step and two images", Cameras, DIRECT), ("An empty step", Empty, ASYNC):
        far = functools.partial(envherd.ExternalEnv, entry_point=f"{__file__}:{kind.__name__}", python=sys.executable)
        makers = {
            ASYNC: functools.partial(gym.vector.AsyncVectorEnv, [kind] * count),  # first, because it may fork
            DIRECT: functools.partial(envherd.VectorEnv, [kind] * count),
            EXTERNAL: functools.partial(envherd.VectorEnv, [far] * count),
        }
        with contextlib.ExitStack() as stack:
            meters = {name: stack.enter_context(contextlib.closing(Meter(make()))) for name, make in makers.items()}
            contenders = {name: functools.partial(meter.rate, seconds) for name, meter in meters.items()}
            samples = harness.in_turns(contenders, rounds)
        yield harness.Table(f"{title}, {count} envs", "env steps a second", samples, baseline)


if __name__ == "__main__":
    for table in run():
        print(table)
