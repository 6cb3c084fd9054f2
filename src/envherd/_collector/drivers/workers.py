"""Rollouts in the workers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from envherd._actors.codec import decode
from envherd._collector import worker as remote
from envherd._collector.batch import Batch, BatchPart, assemble
from envherd._collector.drivers.interface import Driver, Pending
from envherd._collector.plan import Group, Times
from envherd._collector.policy.weights import Encoded
from envherd._collector.recording import Recording
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.system.interrupts import uninterrupted
from envherd._vector.service import Operation


def _take_parts(groups: list[Group], pending_parts: dict[int, BatchPart], parts: dict[int, BatchPart]) -> None:
    for index, part in parts.items():
        groups[index].state = part.state
    pending_parts.update(parts)


class WorkerDriver(Driver):
    """Sends each worker one request for each batch. A batch's `work` is the number of its block, and its requests."""

    def __init__(self, *given: Any, code: PickledCode, lag: int) -> None:
        super().__init__(*given)
        plan = self._plan
        self._code = code
        shared = list(filter(None, (self._engine.share(plan.size) for _ in range(lag + 1) if plan.size)))
        self._plan = dataclasses.replace(plan, blocks=tuple(block for block, _ in shared))
        self._blocks = [plan.observations(memory) for _, memory in shared]
        self._started = 0

    def store(self, weights: Encoded, queue: Sequence[Pending]) -> int:
        # A restarted worker needs the weights of every batch that is unfinished.
        return self._engine.publish(weights.parts, [pending.weights for pending in queue if pending.batch is None])

    def read(self, weights: int) -> Any:
        return decode(self._engine.read_published(weights))[0]

    def install(self, envs: range) -> Operation:
        """What gives the worker of these envs its groups and their policies."""
        groups = [group for group in self._groups if group.envs.start in envs]
        return remote.install, self._plan, groups, [self._code.for_worker() for _ in groups]

    def begin(self, recordings: Sequence[Recording] = ()) -> None:
        self._engine.extend(self.install)

    def has_reset(self, weights: int) -> bool:
        return any(self._engine.extend(lambda envs: (remote.has_reset, weights)))

    def start(self, pending: Pending, queue: list[Pending]) -> None:
        if self._engine.options.max_worker_memory is not None:  # only an idle worker can be replaced
            self.pause(queue)
        self._engine.prepare_task()
        with uninterrupted():
            block = self._started % max(1, len(self._blocks))
            task = remote.run, pending.version, pending.weights, block
            take = functools.partial(_take_parts, self._groups, pending.parts)
            pending.work = block, self._engine.submit_task(task, take)
            self._started += 1
            queue.append(pending)

    def finish(self, pending: Pending) -> Batch:
        if pending.batch is None:
            block, requests = pending.work
            self._engine.await_task(requests)
            parts = [pending.parts[group.index] for group in self._groups]
            copies = self._memory.side_by_side([self._blocks[block]], self._plan.num_envs) if self._blocks else None
            pending.batch = assemble(self._plan, parts, copies, self._joiner)
            pending.work = None
            self._clock.add_workers(self._times_by_worker(parts))
        return pending.batch

    def _times_by_worker(self, parts: Sequence[BatchPart]) -> list[Times]:
        firsts = {shard.start for shard in self._engine.shards}
        times: list[Times] = []
        for part in parts:
            times.append(part.times if part.envs.start in firsts else times.pop().plus(part.times))
        return times

    def is_at_work_on(self, pending: Pending) -> bool:
        return pending.batch is None
