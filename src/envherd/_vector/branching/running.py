"""In a worker: runs each plan in a copy of an env, as many at once as there are cores."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pickle
import sys
from time import monotonic
from typing import NamedTuple

from envherd._runtime import system
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Death, Failure, Kind
from envherd._runtime.serialization.exceptions import Place, Raised
from envherd._runtime.system.interface import ForkEnded, Forks
from envherd._runtime.worker import output
from envherd._runtime.worker.context import program_seeds
from envherd._runtime.worker.randomness.generators import GeneratorState
from envherd._runtime.worker.randomness.seeding import derive_seed
from envherd._runtime.worker.serving import current_session
from envherd._vector.branching.copies import Answer, Original
from envherd._vector.branching.obstacles import obstacle
from envherd._vector.service import EnvService

# The most seconds between two looks at the time limits, and at whether the caller still waits.
_LOOK = 0.02
# Among the keys of `ProgramSeeds.derive`, of which the smaller ones seed workers and envs.
_SEEDS_KEY = 3


class NewSeeds(NamedTuple):
    """What the default seeds derive from: the env's last seed, if it has had one, and its branches since."""

    env_seed: int | None
    calls: int


class BranchSpec(NamedTuple):
    """One call of `branch`. `fns` and `plans` have a pickle for each copy. A seed of None keeps the generators.

    Attributes:
        modules: those that `fn` needs, and that are safe to import once for all copies.
    """

    worker: int
    env: int
    fns: list[bytes]
    plans: list[bytes]
    seeds: list[int | None] | NewSeeds
    modules: list[str]
    timeout: float | None
    warn_after: float | None


class Refusal(NamedTuple):
    reason: str


def branch(service: EnvService, spec: BranchSpec) -> list[bytes] | Failure | Refusal | None:
    """The pickle of each plan's result, or the first failure. None if the caller has stopped waiting."""
    service.status.stage = "branch"
    service.status.item = spec.env
    slot = service.slots[spec.env]
    if slot.interrupted:
        return Refusal("it was lost with its worker, and has begun no episode since. Step or reset it first.")
    slot.enter()
    _import(spec.modules)
    forks = system.open_forks()
    if forks is None:
        return Refusal("a copy is a fork of its process, which is safe only on Linux, and without ENVHERD_PORTABLE.")
    with contextlib.closing(forks):
        if observed := obstacle(slot.env, forks.outside):
            return Refusal(f"{observed}. Only an env that lies wholly in the memory of its own process can be.")
        return _Copies(spec, forks, Original(slot.env, forks)).run()


def _import(modules: list[str]) -> None:
    """Or each copy would take seconds to import torch."""
    for name in modules:
        if name not in sys.modules:
            generators = GeneratorState()
            with contextlib.suppress(Exception):  # a copy that needs the module will report why
                importlib.import_module(name)
            generators.load()


class _Copies:
    def __init__(self, spec: BranchSpec, forks: Forks, original: Original) -> None:
        self._spec = spec
        self._forks = forks
        self._original = original
        self._session = current_session()
        self._running: dict[int, tuple[int, float]] = {}  # by pid, oldest first: the plan, and when it began
        self._results = [b""] * len(spec.plans)
        self._has_warned = False

    def run(self) -> list[bytes] | Failure | None:
        count = len(self._spec.plans)
        most = self._forks.cores()
        look = min([_LOOK, *(limit / 10 for limit in (self._spec.timeout, self._spec.warn_after) if limit)])
        started = 0
        while started < count or self._running:
            if not self._session.is_awaited():
                return None
            if started < count and len(self._running) < most:
                pid = self._forks.start(functools.partial(self._in_copy, started))
                self._running[pid] = started, monotonic()
                started += 1
                continue
            for ended in self._forks.wait(look):
                if (failure := self._take(ended)) is not None:
                    return failure
            if self._running and (failure := self._check_time()) is not None:
                return failure
        return self._results

    def _in_copy(self, plan: int) -> bytes:
        return self._original.run(self._spec.fns[plan], self._spec.plans[plan], self._seed(plan), self._place(plan))

    def _seed(self, plan: int) -> int | None:
        seeds = self._spec.seeds
        if not isinstance(seeds, NewSeeds):
            return seeds[plan]
        # An env that was given no seed may still draw from the global generators, which follow the program's.
        root = program_seeds().derive(_SEEDS_KEY, self._spec.env)[1] if seeds.env_seed is None else seeds.env_seed
        return derive_seed(root, spawn_key=(seeds.calls, plan), bits=64)

    def _place(self, plan: int) -> Place:
        return Place(f"plan {plan}", "a copy of env", self._spec.env)

    def _failure(self, kind: Kind, pid: int, death: Death, raised: Raised | None = None) -> Failure:
        spec = self._spec
        place = self._place(self._running[pid][0])
        return Failure(kind, spec.worker, pid, "", place, False, raised, death, spec.timeout, spec.warn_after)

    def _take(self, ended: ForkEnded) -> Failure | None:
        if not ended.answer:
            return self._failure(Kind.CRASHED, ended.pid, Death(ended.code, dump=ended.dump))
        answer: Answer = pickle.loads(ended.answer)
        for warning in answer.warnings:
            self._session.send_warning(warning)
        if isinstance(answer.result, Raised):
            return self._failure(Kind.RAISED, ended.pid, Death(), answer.result)
        plan, _ = self._running.pop(ended.pid)
        self._results[plan] = answer.result
        return None

    def _check_time(self) -> Failure | None:
        """The worker shows progress while it waits, so the time limits are applied here, to the oldest copy."""
        pid, (_, began) = next(iter(self._running.items()))
        seconds = monotonic() - began
        if self._spec.timeout is not None and seconds > self._spec.timeout:
            return self._failure(Kind.TIMED_OUT, pid, Death(dump=self._forks.stack_dump(pid)))
        if self._spec.warn_after is not None and seconds > self._spec.warn_after and not self._has_warned:
            self._has_warned = True
            slow = self._failure(Kind.SLOW, pid, Death(dump=self._forks.stack_dump(pid)))
            output.warn(f"envherd: {messages.describe(slow)}")
        return None
