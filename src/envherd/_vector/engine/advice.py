"""Tells a user, once, when packing their envs would be much faster."""

from __future__ import annotations

import itertools
import statistics
from time import perf_counter

from envherd._runtime.ipc.status import BUSY_NS
from envherd._runtime.supervision.group import WorkerGroup, log

_WARM_UP, _SAMPLE = 10, 50
# What a step costs each packed worker besides its envs, in seconds.
_OVERHEAD = 20e-6
# The part of a worker's time at work that goes to the request and to cold caches, which packed envs share.
_PER_WORKER = 5e-6


class PackingAdvice:
    """Times the first steps of envs that `num_workers="auto"` gave a process each."""

    def __init__(self, group: WorkerGroup, num_envs: int) -> None:
        self._group, self._num_envs = group, num_envs
        self._cores = group.cores()
        self._began = 0.0
        self._times: list[float] = []
        self._busy: list[int] = []

    def begin(self) -> None:
        self._began = perf_counter()

    def note_step(self) -> bool:
        """Call after each step. True once there is nothing more to learn."""
        if not self._cores < len(self._group.workers) == self._num_envs:
            return True
        self._times.append(perf_counter() - self._began)
        self._busy.append(sum(worker.process.status.words[BUSY_NS] for worker in self._group.workers))
        if len(self._times) < _WARM_UP + _SAMPLE:
            return False
        now = statistics.median(self._times[_WARM_UP:])
        # Time in which an env waits counts as work, so envs that gain from a process each are never told to pack.
        work = statistics.median(after - before for before, after in itertools.pairwise(self._busy[_WARM_UP:])) / 1e9
        packed = max(0.0, work - self._num_envs * _PER_WORKER) / self._cores + _OVERHEAD
        if now >= 2 * packed and not any(worker.restarts for worker in self._group.workers):
            log.warning(
                "envherd: each of the %d envs has a process of its own, and packing them would be about %.0fx as "
                "fast. If they can share a process, pass num_workers=%d, or set metadata['envherd_pack'] = True.",
                self._num_envs,
                now / packed,
                self._cores,
            )
        return True
