"""One policy on a suite of tasks: `evaluate_policy` against a lockstep batch for each task on AsyncVectorEnv."""

import functools
import time
from collections.abc import Iterator

import gymnasium as gym
import harness
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv

import envherd

POLICY_SECONDS = 0.005
SHORTEST = 10
LONGEST = 100
LOCKSTEP = "AsyncVectorEnv, in lockstep"


class Task(gym.Env):
    """An episode's length is drawn evenly from SHORTEST to LONGEST. A step computes for `seconds`."""

    action_space = spaces.Box(-1, 1, (4,))

    def __init__(self, number, seconds):
        self.observation_space = spaces.Box(-1, 1, (8 + number,))
        self.number = number
        self.seconds = seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if seed is None else 1000 * self.number + seed)
        self.left = self.np_random.integers(SHORTEST, LONGEST + 1)
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        until = time.thread_time() + self.seconds
        while time.thread_time() < until:
            pass
        self.left -= 1
        over = self.left == 0
        return np.zeros(self.observation_space.shape, np.float32), 1.0, over, False, {"is_success": over}


def act(observations, episodes=None):
    """Like a policy on a GPU, it leaves the cores free, and takes as long for one row as for many."""
    time.sleep(POLICY_SECONDS)
    return observations[:, :4]


def in_lockstep(tasks, episodes, num_envs):
    """Each batch runs until its longest episode ends. Returns the sum of all returns."""
    total = 0.0
    for make in tasks.values():
        envs = AsyncVectorEnv([make] * num_envs)
        for first in range(0, episodes, num_envs):
            observations, _ = envs.reset(seed=first)
            live = np.ones(num_envs, bool)
            while live.any():
                observations, rewards, terminated, truncated, _ = envs.step(act(observations))
                total += rewards[live].sum()
                live &= ~(terminated | truncated)
        envs.close()
    return total


def with_envherd(tasks, episodes, num_envs):
    report = envherd.evaluate_policy(act, tasks, episodes, num_envs=num_envs, progress=False)
    return sum(task.returns.sum() for task in report.tasks.values())


def compare(step_seconds: float, num_envs: int, quick: bool) -> harness.Table:
    tasks = {f"task {number}": functools.partial(Task, number, step_seconds) for number in range(1 if quick else 4)}
    episodes = num_envs if quick else 48  # a multiple of num_envs, so that no lockstep batch is part empty
    totals = set()

    def rate(evaluate):
        began = time.perf_counter()
        totals.add(evaluate(tasks, episodes, num_envs))
        assert len(totals) == 1, "a contender played other episodes"
        return len(tasks) * episodes / (time.perf_counter() - began)

    contenders = {
        LOCKSTEP: functools.partial(rate, in_lockstep),
        "envherd.evaluate_policy": functools.partial(rate, with_envherd),
    }
    title = (
        f"{len(tasks)} tasks of {episodes} episodes of {SHORTEST} to {LONGEST} steps on {num_envs} envs, "
        f"with {POLICY_SECONDS * 1e3:g} ms a call of the policy and {step_seconds * 1e3:g} ms a step, start included"
    )
    return harness.Table(title, "episodes a second", harness.in_turns(contenders, 1 if quick else 3), LOCKSTEP)


def run(quick: bool = False) -> Iterator[harness.Table]:
    yield compare(0.0, 8, quick)
    yield compare(0.001, 8, quick)
