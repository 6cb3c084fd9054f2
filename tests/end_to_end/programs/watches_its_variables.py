"""Prints the environment variables that differ after its workers have run."""

import contextlib
import os
import sys
import threading

import gymnasium as gym

import envherd

guard = threading.Lock() if sys.argv[1] == "snapshot" else contextlib.nullcontext()


def make():
    with guard:
        return gym.make("CartPole-v1")


before = dict(os.environ)
with envherd.VectorEnv([make] * 2) as envs:
    envs.reset()
    envs.step([0, 0])
print(sorted(os.environ.items() ^ before.items()))
