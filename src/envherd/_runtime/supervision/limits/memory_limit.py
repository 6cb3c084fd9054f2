"""Finds the workers that have passed `max_worker_memory`."""

from __future__ import annotations

import logging
from time import monotonic

from envherd._runtime.backends.interface import Backend
from envherd._runtime.supervision.handle import WorkerHandle

# A worker is measured no more often than lets the measuring take this share of the caller's time.
_SHARE = 0.03


class MemoryLimit:
    def __init__(self, backend: Backend, limit: float, workers: list[WorkerHandle]) -> None:
        self._backend = backend
        self._limit = limit
        self._workers = workers
        self._next: dict[WorkerHandle, float] = {}
        self._within: set[object] = set()
        self._warned = False

    def is_passed(self, worker: WorkerHandle) -> bool:
        """Ask between two of the worker's episodes or tasks."""
        began = monotonic()
        if began < self._next.get(worker, 0.0) or not worker.ready:
            return False
        passed = (self._backend.memory(worker.process, descendants=True) or 0) > self._limit
        self._next[worker] = began + (monotonic() - began) * len(self._workers) / _SHARE
        if not passed:
            self._within.add(worker)
        elif worker.processes > 3 and worker not in self._within and not self._warned:
            self._warned = True
            text = "envherd: worker %d passes max_worker_memory=%d in each episode or task, and is replaced as often."
            logging.getLogger("envherd").warning(text, worker.index, self._limit)
        return passed
