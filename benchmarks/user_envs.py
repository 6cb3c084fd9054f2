"""Envs in plain Python, which envherd does not know: at the defaults beside the floor, and packed beside the limit."""

import contextlib
import functools
from collections.abc import Iterator

import collector
import floor
import gymnasium as gym
import harness
from policy import LOOP, PACKED, in_sandbox
from vector import LIMIT, OURS, USER_WORKLOADS, rate

import envherd
from envherd._cli.policy import PlainLoop
from envherd._cli.rates import MachineLimit, Meter
from envherd._runtime.system import machine

FLOOR = "the floor"


def stepping(title, make, count, seconds, rounds):
    with contextlib.ExitStack() as stack:
        # These two come first, because they fork.
        meters = {FLOOR: floor.Floor(make, count)} if floor.AVAILABLE else {}
        meters["AsyncVectorEnv"] = Meter(gym.vector.AsyncVectorEnv([make] * count, context="fork"))
        meters[LOOP] = Meter(gym.vector.SyncVectorEnv([make] * count))
        meters[LIMIT] = MachineLimit(make, num_envs=count)
        meters[OURS] = Meter(envherd.make_vec(make, count))
        meters[PACKED] = Meter(envherd.make_vec(make, count, num_workers=machine.usable_cores()))
        for meter in meters.values():
            stack.callback(meter.close)
        contenders = {name: functools.partial(rate, meter, seconds) for name, meter in meters.items()}
        return harness.Table(title, "env steps a second", harness.in_turns(contenders, rounds), LOOP)


def rollouts(title, make, count, steps, seconds, rounds):
    with contextlib.ExitStack() as stack:
        rates = {
            LIMIT: stack.enter_context(contextlib.closing(MachineLimit(make, num_envs=count, loop=PlainLoop))).rate,
            OURS: in_sandbox(stack, collector.ours, make, count, steps),
            PACKED: in_sandbox(stack, collector.ours, make, count, steps, machine.usable_cores()),
        }
        samples = harness.in_turns({name: functools.partial(each, seconds) for name, each in rates.items()}, rounds)
        return harness.Table(f"{title}, in a Collector's rollouts", "env steps a second", samples, LIMIT)


def run(quick: bool = False) -> Iterator[harness.Table]:
    seconds, rounds = (0.02, 1) if quick else (0.2, 21)
    for title, (make, count, _) in USER_WORKLOADS.items():
        table = stepping(title, make, 2 if quick else count, seconds, rounds)
        yield table
        for name, bound in ((OURS, FLOOR), (PACKED, LIMIT)):
            if bound in table.samples:
                samples = {each: table.samples[each] for each in (bound, name)}
                yield harness.Table(f"{title}, beside {bound}", table.unit, samples, bound)
    for title, (make, count, _) in USER_WORKLOADS.items():
        yield rollouts(title, make, *((2, 4, 0.02, 1) if quick else (count, collector.STEPS, 0.5, 9)))


if __name__ == "__main__":
    for table in run():
        print(table)
