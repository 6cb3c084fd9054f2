"""Lockstep stepping on four workloads, against every peer and the limit."""

import contextlib
import functools
from collections.abc import Iterator

import harness
import peers
import workloads

import envherd
from envherd._cli.rates import MachineLimit, Meter

WORKLOADS = {
    "CartPole x8": (workloads.cartpole, 8, "CartPole-v1"),
    "CartPole x64": (workloads.cartpole, 64, "CartPole-v1"),
    "HalfCheetah x16": (workloads.half_cheetah, 16, "HalfCheetah-v5"),
    "Pong 4x84x84 x8": (workloads.pong, 8, "Pong-v5"),
}
# envherd does not know these, and EnvPool does not have them.
USER_WORKLOADS = {
    "Forager x32": (workloads.Forager, 32, None),
    "Warehouse x16": (workloads.Warehouse, 16, None),
}
LIMIT, OURS, APART = "the limit", "envherd", "envherd, one env a process"
SLOWEST = "the limit, at its slowest core's pace"


def rate(meter, seconds):
    return harness.then_quiet(meter.rate(seconds))


def best(builders, seconds):
    """The meter of whichever setting is fastest."""
    meters = dict(enumerate(Meter(build()) for build in builders))
    samples = harness.in_turns({key: functools.partial(rate, meter, seconds) for key, meter in meters.items()}, 3)
    winner = meters.pop(max(samples, key=lambda key: sorted(samples[key])[1]))
    for meter in meters.values():
        meter.close()
    return winner


def slowest_pace(limit, seconds):
    """What lockstep could reach at no cost, on cores whose speeds differ."""
    rates = limit.rates(seconds)
    return len(rates) * min(rates)


def run(quick: bool = False) -> Iterator[harness.Table]:
    seconds, rounds = (0.02, 1) if quick else (0.2, 21)
    for title, (make, count, task) in WORKLOADS.items():
        count = 2 if quick else count
        with contextlib.ExitStack() as stack:
            # The peers come first, because they fork.
            meters = {name: best(builders, seconds) for name, builders in peers.settings(make, count, task).items()}
            meters = {
                LIMIT: MachineLimit(make, num_envs=count),
                OURS: Meter(envherd.make_vec(make, count)),
                APART: Meter(envherd.make_vec(make, count, num_workers=count)),
                "envherd, num_workers=0": Meter(envherd.make_vec(make, count, num_workers=0)),
                **meters,
            }
            for meter in meters.values():
                stack.callback(meter.close)
            contenders = {name: functools.partial(rate, meter, seconds) for name, meter in meters.items()}
            contenders[SLOWEST] = functools.partial(slowest_pace, meters[LIMIT], seconds)
            yield harness.Table(title, "env steps a second", harness.in_turns(contenders, rounds), LIMIT)


if __name__ == "__main__":
    for table in run():
        print(table)
