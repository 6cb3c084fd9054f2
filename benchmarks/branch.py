"""`VectorEnv.branch` against a replay of the episode, and against the limit for plans that take long."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator

import harness
import numpy as np
import workloads

import envherd

PLANS = 8
HORIZON = 10


def functions() -> tuple[Callable, Callable]:
    """Local, so that they go by value as a script's do. A module's function has each copy import that module."""

    def total_reward(env, actions) -> float:
        return sum(env.step(action)[1] for action in actions)

    def compute(env, seconds: float) -> None:
        end = time.process_time() + seconds
        while time.process_time() < end:
            pass

    return total_reward, compute


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return 1000 * (time.perf_counter() - began) / repeats


def at_step(step: int, count: int, stack: contextlib.ExitStack) -> envherd.VectorEnv:
    """HalfCheetahs that are all in the same state."""
    envs = stack.enter_context(envherd.make_vec(workloads.half_cheetah, count, recover="replay"))
    envs.reset(seed=[0] * count)
    for action in np.random.default_rng(0).uniform(-1, 1, (step, 1, 6)).astype(np.float32):
        envs.step(action.repeat(count, axis=0))
    return envs


def by_replay(envs: envherd.VectorEnv, state: dict, plans: np.ndarray) -> np.ndarray:
    """One env for each plan, each of which plays the episode again."""
    envs.load_state_dict(state)
    return sum(envs.step(actions)[1] for actions in plans.swapaxes(0, 1))


def run(quick: bool = False) -> Iterator[harness.Table]:
    rounds, repeats = (1, 1) if quick else (9, 3)
    total_reward, compute = functions()
    plans = np.random.default_rng(1).uniform(-1, 1, (PLANS, HORIZON, 6)).astype(np.float32)
    for step in (5,) if quick else (5, 900):
        with contextlib.ExitStack() as stack:
            real, helpers = at_step(step, 1, stack), at_step(step, PLANS, stack)
            works = {
                "branch": functools.partial(real.branch, total_reward, plans),
                "replay": functools.partial(by_replay, helpers, helpers.state_dict(), plans),
            }
            assert works["branch"]() == works["replay"]().tolist()
            timed = {name: functools.partial(milliseconds, work, repeats) for name, work in works.items()}
            title = f"{PLANS} plans of {HORIZON} steps, at step {step} of HalfCheetah"
            yield harness.Table(title, "ms", harness.in_turns(timed, rounds), "replay")

    cores = len(os.sched_getaffinity(0))
    count = cores * (1 if quick else 8)
    with contextlib.ExitStack() as stack:
        work = functools.partial(at_step(5, cores, stack).branch, compute, [0.05] * count)
        rates = {"branch": lambda: 1000 * count / milliseconds(work, 1), "the limit": lambda: cores / 0.05}
        yield harness.Table("plans of 50 ms", "plans a second", harness.in_turns(rates, rounds), "the limit")


if __name__ == "__main__":
    for table in run():
        print(table, end="\n\n")
