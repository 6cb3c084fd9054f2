"""Ends the sharing of cores if a vector env's first steps are too brief to gain from it."""

from __future__ import annotations

import itertools
import statistics
import weakref

from envherd._runtime.ipc.status import BUSY_NS
from envherd._runtime.supervision.group import WorkerGroup
from envherd._vector.engine.features.core_sharing import CoreSharing
from envherd._vector.engine.listeners import Envs, Listeners

_WARM_UP = 10
_SAMPLE = 50
# About as many seconds as it takes to wake a sleeping OpenMP thread.
_BRIEF = 100e-6


class FirstSteps:
    def __init__(self, group: WorkerGroup, listeners: Listeners, sharing: CoreSharing) -> None:
        self._group = group
        self._listeners = weakref.proxy(listeners)
        self._sharing = sharing
        self._busy: list[float] = []
        listeners.committed.append(self._note_step)

    def _note_step(self, envs: Envs, resetting: bool) -> None:
        if envs is not None or resetting:
            return
        self._busy.append(sum(worker.process.status.words[BUSY_NS] for worker in self._group.workers) / 1e9)
        if len(self._busy) < _WARM_UP + _SAMPLE:
            return
        self._listeners.remove(self)
        work = statistics.median(after - before for before, after in itertools.pairwise(self._busy[_WARM_UP:]))
        if 0 < work / self._group.cores() < _BRIEF:
            self._sharing.stop()
