"""Lockstep stepping while a torch policy runs. Each contender has a process of its own, since envherd changes how
that process's OpenMP threads wait. envherd is at its defaults, and each peer at its best setting and thread count.
"""

import contextlib
import functools
import statistics
from collections.abc import Iterator

import harness
import peers
from vector import LIMIT, OURS, USER_WORKLOADS, WORKLOADS

import envherd
from envherd._cli.policy import PlainLoop, PolicyMeter
from envherd._cli.rates import MachineLimit
from envherd._cli.sandbox import Sandbox
from envherd._runtime.system import machine

LOOP, OWN = "SyncVectorEnv", "envherd, num_workers=0"
PACKED = "envherd, a worker a core"


def meter_of(name, make, count, task, seconds):
    """In a sandbox."""
    cores = machine.usable_cores()
    if name == OURS:
        return PolicyMeter(envherd.make_vec(make, count), cores)
    if name == PACKED:
        return PolicyMeter(envherd.make_vec(make, count, num_workers=cores), cores)
    own = [lambda: envherd.make_vec(make, count, num_workers=0)]
    meters = [
        PolicyMeter(build(), cores) for build in (own if name == OWN else peers.settings(make, count, task)[name])
    ]
    for meter in meters:
        meter.tune(seconds / 2, cores)
    best = max(meters, key=lambda meter: statistics.median(meter.rate(seconds / 2) for _ in range(3)))
    for meter in set(meters) - {best}:
        meter.close()
    return best


def in_sandbox(stack, build, *arguments):
    """A function that measures what `build` makes, in a process of its own."""
    sandbox = stack.enter_context(contextlib.closing(Sandbox(None)))
    sandbox.keep(build, *arguments)
    return lambda seconds: harness.then_quiet(sandbox.use("rate", seconds)[0])


def run(quick: bool = False, only=None) -> Iterator[harness.Table]:
    seconds, rounds = (0.02, 1) if quick else (0.25, 15)
    for title, (make, count, task) in {**WORKLOADS, **USER_WORKLOADS}.items():
        count = 2 if quick else count
        ours = [OURS, PACKED, OWN] if title in USER_WORKLOADS else [OURS, OWN]
        with contextlib.ExitStack() as stack:
            rates = {
                LIMIT: stack.enter_context(contextlib.closing(MachineLimit(make, num_envs=count, loop=PlainLoop))).rate
            }
            for name in only or [*ours, *peers.settings(make, count, task)]:
                rates[name] = in_sandbox(stack, meter_of, name, make, count, task, seconds)
            contenders = {name: functools.partial(rate, seconds) for name, rate in rates.items()}
            yield harness.Table(
                f"{title}, with a policy", "env steps a second", harness.in_turns(contenders, rounds), LOOP
            )


if __name__ == "__main__":
    for table in run(only=[OURS, OWN, LOOP]):
        print(table)
