"""In a worker that has one env: measures its first steps, for the advice on packing."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any, NamedTuple, TypeVar

from envherd._runtime import system
from envherd._runtime.ipc.channel import Payload
from envherd._vector.buffers.layout import RESET
from envherd._vector.worker.endpoint import Endpoint
from envherd._vector.worker.packing.watch import Watch

T = TypeVar("T")

# The name under which a worker attaches its sample to a reply.
SAMPLE = "sample"
WARM_UP = 10
STEPS = 50


class Cost(NamedTuple):
    """Seconds on a core, and seconds asleep. Time in which another process had the core is neither."""

    computing: float = 0.0
    waiting: float = 0.0

    def plus(self, other: Cost, share: float = 1.0) -> Cost:
        return Cost(self.computing + share * other.computing, self.waiting + share * other.waiting)


class Sample(NamedTuple):
    """What one worker has seen.

    Attributes:
        step: the mean cost of its env's step.
        reset: that of the first reset.
        process: the seconds for which the whole process had a core, for each step.
        may_share: the env has changed nothing that others in its process would have too, and all could be seen.
        policy: by the number of its envs, what a `Collector`'s policy costs a step.
    """

    step: Cost
    reset: Cost
    process: float
    may_share: bool
    policy: dict[int, Cost] | None = None


def timed(function: Callable[..., T], *arguments: Any) -> tuple[T, Cost]:
    used = process_time()
    began = perf_counter()
    sleeps = system.machine.sleeps()
    result = function(*arguments)
    slept = system.machine.sleeps() != sleeps
    took = perf_counter() - began
    computing = process_time() - used
    if sleeps is None:  # such a system's clock for processor time is too coarse as well
        return result, Cost(took / 2, took / 2)
    return result, Cost(computing, max(0.0, took - computing) if slept else 0.0)


class Sampler:
    """Takes one sample. Steps come to `handle`, or in a task to `step`."""

    def __init__(self, endpoint: Endpoint, env: int, watch: Watch, when_done: Callable[[], None]) -> None:
        self._endpoint = endpoint
        self._env = env
        self._watch = watch
        self._when_done = when_done
        self._reset: Cost | None = None
        self._total = Cost()
        self._count = 0
        self._process = 0.0

    @property
    def is_full(self) -> bool:
        return self._count >= WARM_UP + STEPS

    def step(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.is_full:
            return function(*arguments)
        result, cost = timed(function, *arguments)
        self._count += 1
        if self._count > WARM_UP:
            self._total = self._total.plus(cost)
        if self._count == WARM_UP:
            self._watch.look()  # it notes what caches have been filled with by now
        if self._count in (WARM_UP, WARM_UP + STEPS):
            self._process = process_time() - self._process
        return result

    def handle(self, request: Payload) -> bytes:
        """In the place of the endpoint's. The step after the last that is measured has the sample in its reply."""
        if request[0] >> 1 == RESET:
            reply, cost = timed(self._endpoint.handle, request)
            self._reset = self._reset or cost
            return reply
        if not self.is_full:
            return self.step(self._endpoint.handle, request)
        self._endpoint.afterwards.append(self._attach)
        try:
            return self._endpoint.handle(request)
        finally:
            self._endpoint.afterwards.remove(self._attach)

    def _attach(self, envs: object) -> None:
        self._endpoint.infos.attach(SAMPLE, self._env, self.take())

    def take(self) -> Sample:
        """Once it `is_full`."""
        self._when_done()
        self._watch.look()
        may_share = not (self._watch.changed or self._watch.doubts)
        return Sample(Cost().plus(self._total, 1 / STEPS), self._reset or Cost(), self._process / STEPS, may_share)
