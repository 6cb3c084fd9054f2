"""What each program of test_limits.py begins with."""

import json
import os
import resource
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
from gymnasium.envs.classic_control import CartPoleEnv

import envherd

assert os.getuid() != 0


def limit(name, value):
    resource.setrlimit(getattr(resource, name), (value, resource.getrlimit(getattr(resource, name))[1]))


def my_threads():
    found = [process.info for process in psutil.process_iter(["uids", "num_threads"])]
    return sum(info["num_threads"] for info in found if info["uids"].real == os.getuid())


def attempt(make, count, **options):
    try:
        envherd.VectorEnv([make] * count, **options).close()
        print(json.dumps(["no error", ""]))
    except Exception as error:
        print(json.dumps([type(error).__name__, str(error)]))
    assert not psutil.Process().children(recursive=True)


def threaded():
    for _ in range(30):
        threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
    return CartPoleEnv()


def large_observations(megabytes):
    env = CartPoleEnv()
    env.observation_space = gym.spaces.MultiBinary([megabytes, 1 << 20])
    return env


def heavy():
    env = CartPoleEnv()
    env.metadata, env.ballast = {"envherd_pack": False}, b"x" * 100_000_000
    return env
