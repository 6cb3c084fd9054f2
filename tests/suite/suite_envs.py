"""Small tasks, a policy for them, and the plain loop that `evaluate_policy` must agree with. Workers import this."""

import contextlib
import functools
import os
import random
import time

import gymnasium as gym
import numpy as np
import support
from gymnasium import spaces


@contextlib.contextmanager
def sole_writer(path):
    """On Windows, processes that append at the same time overwrite each other. A killed one gives up this lock."""
    if os.name != "nt":
        yield
        return
    import msvcrt

    with open(f"{path}.lock", "a") as lock:
        while True:
            with contextlib.suppress(OSError):
                msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)  # LK_LOCK would wait a second between tries
                break
            time.sleep(0.001)
        try:
            yield
        finally:
            msvcrt.locking(lock.fileno(), msvcrt.LK_UNLCK, 1)


class Walk(gym.Env):
    """Its course depends on the seed, on every action, and on the global generators. It succeeds in mid-episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, size=2, log=None, pause=0.0, render_mode=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = spaces.Box(-1, 1, (size,), np.float64)
        self.log = log
        self.pause = pause
        self.render_mode = render_mode
        self.bias = np.random.random()
        self.note("build")

    def note(self, event):
        if self.log is not None:
            with sole_writer(self.log), open(self.log, "a") as file:
                file.write(f"{os.getpid()} {event}\n")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed = seed
        self.steps = 0
        self.length = int(self.np_random.integers(3, 31))
        self.position = self.np_random.normal(size=self.observation_space.shape)
        self.note("reset")
        return self.position.copy(), {"steps": 0}

    def step(self, action):
        self.note("step")
        time.sleep(self.pause)
        self.steps += 1
        self.position += action + random.random() * np.random.random() * self.bias
        info = {"steps": self.steps, "is_success": self.steps == 2 and self.seed % 3 == 0, "at": self.position.copy()}
        return self.position.copy(), self.position.sum(), self.steps == self.length, False, info

    def render(self):
        return np.full((33, 47, 3), 8 * self.steps, np.uint8)

    def close(self):
        self.note("close")


class Troubled(Walk):
    """Calls `trouble` in the third step from one seed: every time, or with a `folder` to remember in, once."""

    def __init__(self, trouble, seed, folder=None, **kwargs):
        super().__init__(**kwargs)
        self.trouble = trouble
        self.bad_seed = seed
        self.folder = folder

    def step(self, action):
        if self.seed == self.bad_seed and self.steps == 2 and not (self.folder and os.listdir(self.folder)):
            if self.folder:
                support.note(self.folder, "done")
            self.trouble()
        return super().step(action)


def explode():
    raise OSError("the simulator is gone")


def walks(**kwargs):
    return {f"walk{size}": functools.partial(Walk, size, **kwargs) for size in (1, 2, 3)}


def act(observations, episodes=None):
    return np.clip(-observations / 2, -1, 1)


def plain_loop(tasks, seeds, chunk=1, max_steps=None):
    """For each task, each episode's return, length and success."""
    results = {}
    for name, make in tasks.items():
        np.random.seed(0)
        env = make()
        results[name] = [_episode(env, seed, chunk, max_steps) for seed in seeds]
    return results


def _episode(env, seed, chunk, max_steps):
    random.seed(seed)
    np.random.seed(seed)
    observation, _ = env.reset(seed=seed)
    total = 0.0
    steps = 0
    success = False
    while True:
        if steps % chunk == 0:
            action = act(observation)
        observation, reward, terminated, _, info = env.step(action * (1 + steps % chunk) / chunk)
        total += reward
        steps += 1
        success = success or info["is_success"]
        if terminated or steps == max_steps:
            return total, steps, success


def outcomes(report):
    """A report in the form of `plain_loop`'s result."""
    return {name: list(zip(t.returns, t.lengths, t.successes, strict=True)) for name, t in report.tasks.items()}
