"""Start-up, memory, many envs, many workers, two jobs at once, and idleness."""

import concurrent.futures
import contextlib
import functools
import json
import subprocess
import sys
import time
from collections.abc import Iterator

import harness
import psutil
import workloads

import envherd
from envherd._cli.rates import Meter
from envherd._cli.sandbox import Sandbox

# A fresh program each time: a fork server lives on, and a second start would not pay for it.
START = """
import json, sys, time, psutil, gymnasium as gym, envherd
library, count, monitor = json.loads(sys.argv[1])
if monitor:
    from stable_baselines3.common.monitor import Monitor
    make = lambda: Monitor(gym.make("CartPole-v1"))
else:
    make = lambda: gym.make("CartPole-v1")
began = time.perf_counter()
if library == "envherd":
    envs = envherd.VectorEnv([make] * count, num_workers=count)
else:
    envs = gym.vector.AsyncVectorEnv([make] * count, context="forkserver")
envs.reset()
seconds = time.perf_counter() - began
envs.step(envs.action_space.sample())
print(json.dumps([seconds, sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True)) / 2**20]))
envs.close()
"""
FORKSERVER = "AsyncVectorEnv (forkserver)"


def start(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", START, json.dumps(arguments)]))


def starts(count, monitor, rounds):
    both = harness.in_turns(
        {name: functools.partial(start, name, count, monitor) for name in ("envherd", FORKSERVER)}, rounds
    )
    title = f"{count} CartPole workers" + " with SB3's Monitor" * monitor
    for column, unit in enumerate(("seconds to start", "MB of proportional set size")):
        yield harness.Table(
            title, unit, {name: [row[column] for row in rows] for name, rows in both.items()}, FORKSERVER
        )


def family():
    return psutil.Process().children(recursive=True)


def sizes(shapes, seconds, rounds):
    with contextlib.ExitStack() as stack:
        contenders, memory = {}, {}
        for name, (count, workers) in shapes.items():
            before = set(family())
            meter = Meter(stack.enter_context(envherd.make_vec(workloads.cartpole, count, num_workers=workers)))
            meter.rate(seconds)
            memory[name] = [sum(process.memory_full_info().pss for process in set(family()) - before) / 2**20]
            contenders[name] = lambda meter=meter, count=count: 1e3 * count / meter.rate(seconds)
        yield harness.Table("CartPole at scale", "ms a step", harness.in_turns(contenders, rounds), next(iter(shapes)))
        yield harness.Table("CartPole at scale", "MB of proportional set size", memory, next(iter(shapes)))
        time.sleep(0.5)
        used = [-sum(sum(process.cpu_times()[:2]) for process in family())]
        time.sleep(10 * seconds)
        used.append(sum(sum(process.cpu_times()[:2]) for process in family()))
        yield harness.Table("All those workers, idle", "% of one core", {"envherd": [10 * sum(used) / seconds]})


def job(count):
    return Meter(envherd.make_vec(workloads.cartpole, count))


def two_jobs(count, seconds, rounds):
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(contextlib.closing(Sandbox(None, 1))) for _ in range(2)]
        for each in jobs:
            each.keep(job, count)
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(2))

        def slowest(chosen):
            return min(threads.map(lambda each: each.use("rate", seconds)[0], chosen))

        contenders = {"alone": lambda: slowest(jobs[:1]), "the slower of two at once": lambda: slowest(jobs)}
        return harness.Table(
            f"Two jobs of CartPole x{count}", "env steps a second", harness.in_turns(contenders, rounds), "alone"
        )


def run(quick: bool = False) -> Iterator[harness.Table]:
    count, seconds, rounds = (2, 0.05, 1) if quick else (64, 0.3, 9)
    yield from starts(count, False, min(rounds, 3))
    yield from starts(count, True, 1)  # the peer takes minutes
    shapes = {f"{count} envs": (count, "auto"), f"{10 * count} envs": (10 * count, "auto")}
    yield from sizes({**shapes, f"{4 * count} envs, a process each": (4 * count, 4 * count)}, seconds, rounds)
    for envs in (8, 64):
        yield two_jobs(envs, seconds, rounds)


if __name__ == "__main__":
    for table in run():
        print(table)
