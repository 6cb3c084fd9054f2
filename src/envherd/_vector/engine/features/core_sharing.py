"""Keeps the caller's OpenMP threads from spinning while local workers step: see `system/openmp.py`.

It times the first steps, and stops if the workers need the cores for less time than it takes to wake such a thread.
"""

from __future__ import annotations

import itertools
import statistics
import weakref

from envherd._runtime.ipc.status import BUSY_NS
from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.system import openmp
from envherd._vector.engine.listeners import Envs, Listeners

_WARM_UP = 10
_SAMPLE = 50
# About as many seconds as it takes to wake a sleeping OpenMP thread.
_BRIEF = 100e-6


class CoreSharing:
    def __init__(self, group: WorkerGroup, listeners: Listeners) -> None:
        self._group = group
        self._listeners = weakref.proxy(listeners)
        # After each of the first steps, the seconds for which all workers together have been at work so far.
        self._busy: list[float] = []
        listeners.before_step.append(self._before_step)
        listeners.committed.append(self._note_step)

    def _before_step(self) -> None:
        if not openmp.is_held():
            self._group.share_cores()

    def _note_step(self, envs: Envs, resetting: bool) -> None:
        if envs is not None or resetting:
            return
        self._busy.append(sum(worker.process.status.words[BUSY_NS] for worker in self._group.workers) / 1e9)
        if len(self._busy) < _WARM_UP + _SAMPLE:
            return
        self._listeners.remove(self)
        work = statistics.median(after - before for before, after in itertools.pairwise(self._busy[_WARM_UP:]))
        if 0 < work / self._group.cores() < _BRIEF:
            self._group.share_cores(False)
        else:  # the sharing goes on, without the timing
            self._listeners.before_step.append(self._before_step)
