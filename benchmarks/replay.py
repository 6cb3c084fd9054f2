"""What it costs to keep the record that `recover="replay"` needs."""

import contextlib
import functools
from collections.abc import Iterator

import harness
import workloads

import envherd
from envherd._cli.rates import Meter

WORKLOADS = {"CartPole x64": (workloads.cartpole, 64), "HalfCheetah x16": (workloads.half_cheetah, 16)}


def run(quick: bool = False) -> Iterator[harness.Table]:
    seconds, rounds = (0.02, 1) if quick else (0.2, 21)
    for title, (make, count) in WORKLOADS.items():
        with contextlib.ExitStack() as stack:
            contenders = {}
            for recover in ("truncate", "replay"):
                envs = stack.enter_context(envherd.make_vec(make, count, recover=recover, max_restarts=1))
                contenders[recover] = functools.partial(Meter(envs).rate, seconds)
            yield harness.Table(title, "env steps a second", harness.in_turns(contenders, rounds), "truncate")
