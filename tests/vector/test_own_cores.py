"""A worker of envs that were packed by hand moves back to a core of its own, and is not pinned there."""

import os

import gymnasium as gym
import numpy as np
import pytest
from marks import linux_only

import envherd

posix = pytest.importorskip("posix")  # has the functions of `os`, and is not patched

CORES = sorted(getattr(os, "sched_getaffinity", lambda _: ())(0))
pytestmark = [linux_only, pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")]


class Strayer(gym.Env):
    """Each reset and step ends on the last core. It notes the cores that anyone else gives its process.

    It does so from the start, for a slow move is followed by a pause, which can outlast all the steps.
    """

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, stays):
        self.stays = stays
        self.given = []
        set_affinity = os.sched_setaffinity
        os.sched_setaffinity = lambda pid, cores: (self.given.append(sorted(cores)), set_affinity(pid, cores))

    def stray(self):
        posix.sched_setaffinity(0, CORES[-1:])
        if not self.stays:
            posix.sched_setaffinity(0, CORES)

    def reset(self, *, seed=None, options=None):
        self.stray()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.stray()
        return np.zeros(1, np.float32), 0.0, False, False, {}

    def cores(self):
        return sorted(os.sched_getaffinity(0))


def after_straying(envs_a_worker, stays=False, **options):
    """For the first worker: the cores that envherd gave it, and those that it has in the end."""
    count = envs_a_worker * len(CORES)
    with envherd.VectorEnv([lambda: Strayer(stays)] * count, num_workers=len(CORES), **options) as envs:
        envs.reset()
        for _ in range(20):
            envs.step(np.zeros(count, int))
        return envs.get_attr("given")[0], envs.call("cores")[0]


def test_a_worker_goes_back_and_keeps_all_cores():
    given, cores = after_straying(2)
    assert given[:2] == [CORES[:1], CORES]
    assert cores == CORES


def test_cores_that_an_env_has_chosen_are_kept():
    assert after_straying(2, stays=True) == ([], CORES[-1:])


def test_an_env_with_a_process_of_its_own_is_not_moved():
    assert after_straying(1) == ([], CORES)


def test_a_worker_with_several_threads_is_not_moved():
    assert after_straying(2, threads_per_worker=2) == ([], CORES)
