"""Episodes of uneven length, and empty tasks, against the standard library's pools and loky."""

import contextlib
import functools
import multiprocessing
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import harness
import loky
import numpy as np

import envherd

SPAWN = multiprocessing.get_context("spawn")
make_env = functools.partial(gym.make, "CartPole-v1", max_episode_steps=2000)
own_env = functools.cache(make_env)


def policy_fn(weights):
    return lambda observation: int(weights @ observation > 0)


def play(job):
    """One episode, seeded as the evaluator seeds it. Returns its length."""
    weights, seed = job
    env, policy = own_env(), policy_fn(weights.copy())
    random.seed(seed)
    np.random.seed(seed)
    env.action_space.seed(seed)
    env.observation_space.seed(seed)
    observation, _ = env.reset(seed=seed)
    length, total, over = 0, 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        length, total, over = length + 1, total + float(reward), terminated or truncated
    return length


def play_for(jobs, seconds):
    """Steps a second of a process that has every episode in hand, and talks to nobody."""
    own_env()
    began, steps = time.perf_counter(), 0
    for job in jobs:
        steps += play(job)
        if time.perf_counter() - began > seconds:
            break
    return steps / (time.perf_counter() - began)


def nothing():
    pass


def episodes(count: int, quick: bool) -> harness.Table:
    population = np.random.default_rng(0).normal((0, 0.3, 0.8, 0.8), 0.7, (16 if quick else 64, 4))
    each = 1 if quick else 4
    with contextlib.ExitStack() as stack:
        evaluator = stack.enter_context(envherd.Evaluator(make_env, policy_fn, count))
        standard = stack.enter_context(SPAWN.Pool(count))
        executor = stack.enter_context(loky.ProcessPoolExecutor(count))
        began = time.perf_counter()
        first = evaluator.evaluate(population, each)
        seconds, steps = time.perf_counter() - began, first.lengths.sum()
        jobs = [(weights, int(seed)) for weights, row in zip(population, first.seeds, strict=True) for seed in row]
        shuffled = [random.Random(index).sample(jobs, len(jobs)) * 2 for index in range(count)]

        def timed(generation):
            began = time.perf_counter()
            played = sum(generation())
            assert played == steps, "a contender played other episodes"
            return steps / (time.perf_counter() - began)

        contenders = {
            "limit": lambda: sum(standard.starmap(play_for, [(order, seconds) for order in shuffled], 1)),
            "envherd.Evaluator": lambda: timed(lambda: evaluator.evaluate(population, each).lengths.sum(axis=1)),
        }
        for chunk in (1, 4) if quick else (1, 4, 16):
            contenders[f"multiprocessing.Pool, chunks of {chunk}"] = functools.partial(
                timed, functools.partial(standard.map, play, jobs, chunk)
            )
            contenders[f"loky, chunks of {chunk}"] = functools.partial(
                timed, functools.partial(executor.map, play, jobs, chunksize=chunk)
            )
        standard.map(play, jobs[: 8 * count], 1)
        list(executor.map(play, jobs[: 8 * count]))
        samples = harness.in_turns(contenders, 1 if quick else 9)
    title = f"A generation of {len(jobs)} CartPole episodes of {first.lengths.min()} to {first.lengths.max():,} steps"
    return harness.Table(title, "env steps a second", samples, "limit")


def empty_tasks(count: int, quick: bool) -> harness.Table:
    def rate(executor, tasks=200 if quick else 5000):
        began = time.perf_counter()
        for future in [executor.submit(nothing) for _ in range(tasks)]:
            future.result()
        return tasks / (time.perf_counter() - began)

    with contextlib.ExitStack() as stack:
        executors = {
            "envherd.Pool": stack.enter_context(envherd.Pool(count)),
            "ProcessPoolExecutor": stack.enter_context(ProcessPoolExecutor(count, SPAWN)),
            "loky": stack.enter_context(loky.ProcessPoolExecutor(count)),
        }
        for executor in executors.values():
            rate(executor)
        contenders = {name: functools.partial(rate, executor) for name, executor in executors.items()}
        samples = harness.in_turns(contenders, 1 if quick else 5)
    return harness.Table("Empty tasks, submitted one by one", "tasks a second", samples, "ProcessPoolExecutor")


def run(quick: bool = False) -> Iterator[harness.Table]:
    count = loky.cpu_count()
    yield episodes(count, quick)
    yield empty_tasks(count, quick)


if __name__ == "__main__":
    import population  # by name, so that every contender's workers import these functions and keep their env

    for table in population.run():
        print(table, end="\n\n")
