"""Learns from a vector env's first steps. Nothing here changes a result."""

from __future__ import annotations

import itertools
import statistics
import weakref
from time import perf_counter

from envherd._runtime.ipc.status import BUSY_NS
from envherd._runtime.supervision.group import WorkerGroup, log
from envherd._vector.engine.features.core_sharing import CoreSharing
from envherd._vector.engine.listeners import Envs, Listeners

_WARM_UP = 10
_SAMPLE = 50
# What a step costs besides its envs when they are packed, and when they run in the caller, in seconds.
_PACKED_OVERHEAD = 30e-6
_OWN_OVERHEAD = 5e-6
# The part of a worker's time at work that goes to the request and to cold caches, which envs in one process share.
_PER_WORKER = 5e-6
_WORTH_SAYING = 1.5
_BRIEF = 100e-6


def _median_gap(values: list[float]) -> float:
    return statistics.median(after - before for before, after in itertools.pairwise(values[_WARM_UP:]))


class FirstSteps:
    """Times the steps, and the caller's time between them. With `advise`, says once if packing would be faster."""

    def __init__(
        self, group: WorkerGroup, num_envs: int, advise: bool, listeners: Listeners, sharing: CoreSharing | None
    ) -> None:
        self._group = group
        self._num_envs = num_envs
        self._advise = advise
        self._listeners = weakref.proxy(listeners)
        self._sharing = sharing
        self._cores = group.cores()
        self._began = 0.0
        self._times: list[float] = []
        self._ends: list[float] = []
        self._busy: list[float] = []
        listeners.before_step.append(self._begin)
        listeners.committed.append(self._note_step)

    def _begin(self) -> None:
        self._began = perf_counter()

    def _note_step(self, envs: Envs, resetting: bool) -> None:
        if envs is not None or resetting:
            return
        self._ends.append(perf_counter())
        self._times.append(self._ends[-1] - self._began)
        self._busy.append(sum(worker.process.status.words[BUSY_NS] for worker in self._group.workers) / 1e9)
        if len(self._times) < _WARM_UP + _SAMPLE:
            return
        self._listeners.remove(self)
        if self._sharing is not None and 0 < _median_gap(self._busy) / self._cores < _BRIEF:
            self._sharing.stop()
        apart = self._cores < len(self._group.workers) == self._num_envs
        if self._advise and apart and not any(worker.restarts for worker in self._group.workers):
            self.advise(_median_gap(self._ends), statistics.median(self._times[_WARM_UP:]), _median_gap(self._busy))

    def advise(self, turn: float, step: float, work: float) -> None:
        """Given the seconds of one turn of the user's loop, of the step in it, and of all workers' work on that."""
        # Time in which an env waits counts as work, so envs that gain from a process each are never told to pack.
        work = max(work / 2, work - self._num_envs * _PER_WORKER)
        steps = {self._cores: work / self._cores + _PACKED_OVERHEAD, 0: work + _OWN_OVERHEAD}
        best = min(steps, key=steps.__getitem__)
        gain = turn / (max(0.0, turn - step) + steps[best])
        if gain >= _WORTH_SAYING:
            log.warning(
                "envherd: each of the %d envs has a process of its own. If they can share one, pass num_workers=%d%s: "
                "your loop would be about %.1fx as fast.",
                *(self._num_envs, best, ", or set metadata['envherd_pack'] = True" * bool(best), gain),
            )
