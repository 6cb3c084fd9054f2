"""The contenders, each in a sandbox of its own, and their comparison."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import psutil
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from envherd._cli.rates import BareLoop, MachineLimit, Meter
from envherd._cli.sandbox import Sandbox, SandboxError, doing
from envherd._cli.target import Target
from envherd._vector.gym_env import VectorEnv
from envherd._vector.worker.packing.rule import is_packable
from envherd.errors import ResourceLimitError

PACKED = "envherd, packed"
APART = "envherd, one env a process"
OWN = "envherd, num_workers=0"
SYNC = "SyncVectorEnv"
ASYNC = "AsyncVectorEnv"
LIMIT = "the limit"


@dataclasses.dataclass(frozen=True)
class Costs:
    """What one env takes: seconds to build and reset, seconds a step, and the bytes of a process that holds it."""

    build: float
    step: float
    memory: int
    packable: bool


def survey(target: Target) -> tuple[Target, Costs]:
    """In a sandbox: try one env. Returns the resolved target too."""
    doing("the loading of its code")
    target = target.resolved()
    doing("the building of the env")
    target().close()  # the first of its kind also pays for imports
    began = perf_counter()
    with contextlib.closing(BareLoop(target)) as loop:
        build = perf_counter() - began
        memory = psutil.Process().memory_info().rss
        costs = Costs(build, 1 / loop.rate(0.1), memory, is_packable(loop.envs[0]))
        doing("close")
    return target, costs


@dataclasses.dataclass
class Row:
    """One contender's env steps a second in each round, or why it has none."""

    name: str
    processes: int
    samples: list[float] = dataclasses.field(default_factory=list)
    failure: str | None = None

    @property
    def rate(self) -> float:
        """The median; 0 after a failure."""
        return 0.0 if self.failure else statistics.median(self.samples)


def _contender(name: str, target: Target, num_envs: int, processes: int, cores: int, policy: bool) -> Any:
    """In a sandbox: the meter of one contender's vector env. With a policy, each peer gets its best thread count."""
    doing("the building of its envs")
    env_fns = [target.factory()] * num_envs
    if name in (SYNC, ASYNC):
        envs: Any = (SyncVectorEnv if name == SYNC else AsyncVectorEnv)(env_fns)
    else:
        envs = VectorEnv(env_fns, num_workers=0 if name == OWN else processes, warn_after=None)
    doing("stepping")
    if not policy:
        return Meter(envs)
    from envherd._cli.policy import PolicyMeter

    meter = PolicyMeter(envs, cores)
    if name in (SYNC, ASYNC, OWN):
        meter.tune(0.05, cores)
    return meter


def _plain_loop(*arguments: Any) -> Any:
    """Makes a `PlainLoop` in a sandbox, so that the command itself does not import torch."""
    from envherd._cli.policy import PlainLoop

    return PlainLoop(*arguments)


@dataclasses.dataclass(frozen=True)
class Contest:
    """The terms on which contenders are compared. `timeout` is what each gets beyond its expected time."""

    target: Target
    costs: Costs
    cores: int
    rounds: int
    seconds: float
    timeout: float
    policy: bool = False

    def _enter(self, row: Row, num_envs: int, stack: contextlib.ExitStack) -> Callable[[], float]:
        timeout = round(self.timeout + self.seconds + 3 * num_envs * max(self.costs.build, 2 * self.costs.step), 1)
        if row.name == LIMIT:
            held = num_envs if self.policy or self.costs.packable else 1
            loop = _plain_loop if self.policy else BareLoop
            limit = stack.enter_context(
                contextlib.closing(MachineLimit(self.target, row.processes, timeout, held, loop))
            )
            return functools.partial(limit.rate, self.seconds)
        sandbox = stack.enter_context(contextlib.closing(Sandbox(timeout)))
        sandbox.keep(_contender, row.name, self.target, num_envs, row.processes, self.cores, self.policy)
        return lambda: float(sandbox.use("rate", self.seconds)[0])

    def run(self, num_envs: int, advance: Callable[[str, float], None]) -> list[Row]:
        """Start every contender, then measure them in turns, so that the machine's drift touches all alike."""
        shared = min(self.cores, num_envs)
        rows = [Row(PACKED, shared)] if shared < num_envs else []
        rows += [
            Row(APART, num_envs),
            *[Row(OWN, 1)] * self.policy,
            Row(SYNC, 1),
            Row(ASYNC, num_envs),
            Row(LIMIT, shared),
        ]
        stacks = {row.name: contextlib.ExitStack() for row in rows}
        measures = {}

        @contextlib.contextmanager
        def failure_noted(row: Row) -> Iterator[None]:
            try:
                yield
            except (SandboxError, ResourceLimitError) as error:
                row.failure = str(error)
                stacks[row.name].close()

        with contextlib.ExitStack() as everything:
            for place, row in enumerate(rows):
                advance(f"starting {row.name}", place / len(rows) / 3)
                with failure_noted(row):
                    measures[row.name] = self._enter(row, num_envs, everything.enter_context(stacks[row.name]))
            for turn in range(self.rounds):
                advance(f"round {turn + 1} of {self.rounds}", (1 + 2 * turn / self.rounds) / 3)
                for row in rows[turn % len(rows) :] + rows[: turn % len(rows)]:
                    if row.failure is None:
                        with failure_noted(row):
                            row.samples.append(measures[row.name]())
        return rows
