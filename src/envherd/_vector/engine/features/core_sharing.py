"""Keeps the caller's OpenMP threads from spinning while local workers step: see `system/openmp.py`."""

from __future__ import annotations

import weakref

from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.system import openmp
from envherd._vector.engine.listeners import Listeners


class CoreSharing:
    def __init__(self, group: WorkerGroup, listeners: Listeners) -> None:
        self._group = group
        self._listeners = weakref.proxy(listeners)
        listeners.before_step.append(self._before_step)

    def _before_step(self) -> None:
        if not openmp.is_held():
            self._group.share_cores()

    def stop(self) -> None:
        """For workers that need the cores for less time than it takes to wake a sleeping thread."""
        self._listeners.remove(self)
        self._group.share_cores(False)
