"""How the rates grow with the cores. For each number of cores, a process that may use only so many measures them all.

Linux alone lets a process limit itself and its children in this way.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import collector
import gymnasium as gym
import harness
import vector
import workloads
from policy import in_sandbox
from vector import LIMIT, OURS

import envherd
from envherd._cli.policy import PlainLoop
from envherd._cli.rates import MachineLimit, Meter

# Each has its env, and how many of them there are for each core.
STEPPED = {
    "CartPole": (workloads.cartpole, 32),
    "HalfCheetah": (workloads.half_cheetah, 8),
    "Pong 4x84x84": (workloads.pong, 4),
    "Warehouse": (workloads.Warehouse, 8),
}
COLLECTED = ("CartPole", "HalfCheetah")


def stepping(make, count, seconds, rounds):
    builders = {
        # The peer that forks comes first.
        "AsyncVectorEnv": lambda: Meter(gym.vector.AsyncVectorEnv([make] * count)),
        "SyncVectorEnv": lambda: Meter(gym.vector.SyncVectorEnv([make] * count)),
        OURS: lambda: Meter(envherd.make_vec(make, count)),
        LIMIT: lambda: MachineLimit(make, num_envs=count),
    }
    if make is workloads.cartpole:
        del builders["AsyncVectorEnv"]  # it would be hundreds of processes
    with contextlib.ExitStack() as stack:
        meters = {name: stack.enter_context(contextlib.closing(build())) for name, build in builders.items()}
        contenders = {name: functools.partial(vector.rate, meter, seconds) for name, meter in meters.items()}
        return harness.in_turns(contenders, rounds)


def collecting(make, count, seconds, rounds):
    with contextlib.ExitStack() as stack:
        rates = {
            collector.OURS: in_sandbox(stack, collector.ours, make, count, collector.STEPS),
            LIMIT: stack.enter_context(contextlib.closing(MachineLimit(make, num_envs=count, loop=PlainLoop))).rate,
        }
        return harness.in_turns({name: functools.partial(rate, seconds) for name, rate in rates.items()}, rounds)


def measure(quick):
    """On the cores that this process may use."""
    cores = len(os.sched_getaffinity(0))
    seconds, rounds = (0.02, 1) if quick else (0.15, 7)
    for way, titles in ((stepping, STEPPED), (collecting, COLLECTED)):
        for title in titles:
            make, share = STEPPED[title]
            count = cores * (1 if quick else share)
            samples = way(make, count, seconds, rounds)
            yield harness.Table(
                f"{title} x{count}, {way.__name__}, cores: {cores}", "env steps a second", samples, LIMIT
            )


def run(quick: bool = False) -> Iterator[harness.Table]:
    if not hasattr(os, "sched_setaffinity"):
        return
    usable = sorted(os.sched_getaffinity(0))
    powers_of_two = {2**power for power in range(1, len(usable).bit_length())}
    for count in sorted(powers_of_two | {len(usable)}):
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "tables")
            # Before the interpreter starts, since libraries size their thread pools as they are imported.
            limit = functools.partial(os.sched_setaffinity, 0, usable[:count])
            subprocess.run([sys.executable, __file__, results, *["--quick"] * quick], preexec_fn=limit, check=True)
            yield from pickle.loads(results.read_bytes())


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(list(measure(quick="--quick" in sys.argv))))
