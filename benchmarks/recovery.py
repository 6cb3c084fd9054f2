"""How long after a worker is killed its death is raised, or it is stepping again."""

import contextlib
import logging
import time
from collections.abc import Iterator

import harness
import numpy as np
import psutil
import workloads

import envherd


def kill_and_step(max_restarts):
    with envherd.make_vec(workloads.cartpole, 8, max_restarts=max_restarts) as envs:
        actions = np.zeros(8, int)
        envs.reset(seed=0)
        envs.step(actions)
        victim = psutil.Process(envs.stats()[0].pid)
        began = time.perf_counter()
        victim.kill()
        with contextlib.suppress(envherd.WorkerCrashed):
            while "worker_restarted" not in envs.step(actions)[4]:
                pass
            envs.step(actions)  # the reset
            envs.step(actions)  # the new episode's first step
        return 1e3 * (time.perf_counter() - began)


def run(quick: bool = False) -> Iterator[harness.Table]:
    logging.getLogger("envherd").setLevel(logging.ERROR)
    contenders = {"WorkerCrashed is raised": lambda: kill_and_step(0), "it is stepping again": lambda: kill_and_step(1)}
    yield harness.Table("After SIGKILL of a CartPole worker", "ms", harness.in_turns(contenders, 1 if quick else 11))


if __name__ == "__main__":
    for table in run():
        print(table)
