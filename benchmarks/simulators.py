"""Envs that get a process each: large observations, steady waits, and uneven ones."""

import contextlib
import functools
import time
from collections.abc import Iterator

import gymnasium as gym
import harness
import numpy as np
import workloads

import envherd
from envherd._cli.rates import Meter

ASYNC = "AsyncVectorEnv"


def first_ready(envs, seconds):
    actions, steps, began = np.zeros(envs.num_envs, int), 0, time.perf_counter()
    envs.send(actions)
    while (elapsed := time.perf_counter() - began) < seconds:
        ids = envs.recv(min_envs=envs.num_envs // 4)[-1]
        envs.send(actions[ids], ids)
        steps += len(ids)
    envs.recv(min_envs=envs.num_envs)
    return steps / elapsed


def run(quick: bool = False) -> Iterator[harness.Table]:
    seconds, rounds = (0.05, 1) if quick else (0.3, 11)
    for title, make, count, arguments in (
        ("240x320x3 observations x8", workloads.Camera, 8, {"envherd, packed": {"num_workers": 2}}),
        ("5 ms waits x16", workloads.Sleeper, 16, {}),
        ("heavy-tailed waits x16", functools.partial(workloads.Sleeper, heavy_tailed=True), 16, {}),
    ):
        with contextlib.ExitStack() as stack:
            envs = {ASYNC: gym.vector.AsyncVectorEnv([make] * count, context="fork")}
            for name, extra in {"envherd": {}, **arguments}.items():
                envs[name] = envherd.make_vec(make, count, **extra)
            meters = {name: stack.enter_context(contextlib.closing(Meter(each))) for name, each in envs.items()}
            contenders = {name: functools.partial(meter.rate, seconds) for name, meter in meters.items()}
            if title.startswith("heavy"):
                contenders["envherd, send and recv"] = functools.partial(first_ready, envs["envherd"], seconds)
            yield harness.Table(title, "env steps a second", harness.in_turns(contenders, rounds), ASYNC)


if __name__ == "__main__":
    for table in run():
        print(table)
