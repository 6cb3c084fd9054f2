"""In a worker: lets a task step some of the envs many times without the caller, and then tell the engine of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envherd._runtime.worker.randomness.generators import GeneratorState
from envherd._vector.buffers.writers import InfoWriter, StepWriter
from envherd._vector.replay.log import Progress, Steps, Stretch, own_copy
from envherd._vector.service import EnvService
from envherd._vector.worker.runner import EnvRunner
from envherd._vector.worker.totals import TotalsWriter

# Each takes an env's index first. The env may reuse what they are given as soon as they return.
OnInfo = Callable[[int, Any], None]
OnEnd = Callable[[int, Any, Any], None]  # the final observation and the last info


class _DirectInfos(InfoWriter):
    """Hands infos to the task, in place of packing them for a reply."""

    on_end: OnEnd

    def __init__(self, envs: range) -> None:
        super().__init__()
        self.ended = np.zeros(len(envs), bool)
        self._first_env = envs.start

    def add_final(self, env: int, observation: Any, info: Any) -> None:
        self.ended[env - self._first_env] = True
        self.on_end(env, observation, info)


class LocalEnvs:
    """A run of a service's envs. Call `step` inside `stepping`, and return `progress` from the task.

    Attributes:
        buffer: the results of the last step, with a row for each of `envs`.
    """

    def __init__(self, service: EnvService, envs: range) -> None:
        self._service = service
        self._envs = envs
        self.buffer = service.layout.private_buffer(len(envs))
        self._infos = _DirectInfos(envs)
        self._runner = EnvRunner([service.slots[env] for env in envs], service.status)
        self._writer = StepWriter(self.buffer, envs, envs.start, self._infos)
        self._tasks_generators = GeneratorState()
        self._steps: Steps | None = None
        self._count = 0
        self._unreported: list[int] = []
        # By env, the step in which its last episode began.
        self._started_at: dict[int, int] = {}

    @contextlib.contextmanager
    def stepping(self, on_info: OnInfo, on_end: OnEnd) -> Iterator[None]:
        """Between two steps, the process's global generators are the task's."""
        self._service.pause()
        self._infos.add = on_info
        self._infos.on_end = on_end
        self._steps = Steps(self.buffer) if self._service.layout.logged else None
        self._count = 0
        self._started_at = {}
        self._infos.ended[:] = False
        self._service.unreported = self._unreported
        try:
            yield
        finally:
            self._service.unreported = None

    def step(self, actions: Any) -> None:
        service = self._service
        logged = None if self._steps is None else own_copy(actions)
        # An env that shares them does not draw, but its first reset after a restart seeds them.
        if service.isolated or not self._count:
            self._tasks_generators.save()
            self._runner.step(actions, self._writer)
            service.pause()
            self._tasks_generators.load()
        else:
            self._runner.step(actions, self._writer)
        if self.buffer.has_pickles:
            self.buffer.pickles[:] = [self._infos.pickles[env] for env in self._envs]
        while self._unreported:
            self._started_at[self._unreported.pop()] = self._count
        if self._steps is not None:
            self._steps.add(logged, self.buffer)
        self._count += 1

    def progress(self) -> Progress:
        starts = {env: self._service.recorders[env].take_start() for env in self._started_at}
        stretches = []
        if self._steps is not None:
            for row, env in enumerate(self._envs):
                actions, results = self._steps.of_row(row, self._started_at.get(env, 0))
                stretches.append(Stretch.of(starts.get(env), actions, results))
        if self.buffer.totals is not None:
            TotalsWriter(self._runner.slots, self._envs.start).write(self.buffer, self._envs)
        arrays = [array.copy() for array in self.buffer.all_arrays]
        return Progress(self._envs, arrays, list(self.buffer.pickles), self._infos.ended.copy(), starts, stretches)
