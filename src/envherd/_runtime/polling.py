"""The first, short part of every wait: poll, and yield the core between polls."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from envherd._runtime import system

# Waking a blocked process costs tens of microseconds, which is worth saving only on short waits.
_LONGEST = 400e-6
_SHORTEST = 20e-6


class Poller:
    """Polls for as long as recent waits suggest that it pays."""

    def __init__(self) -> None:
        self._budget = _LONGEST
        self._began = 0.0

    def poll(self, arrived: Callable[[], bool]) -> bool:
        """Poll until `arrived()`. On False the caller blocks, and then calls `woke`."""
        if arrived():
            return True
        self._began = perf_counter()
        if not self._budget:
            return False
        end = self._began + self._budget
        yield_core = system.yield_core
        while True:
            yield_core()
            if arrived():
                self._budget = _LONGEST
                return True
            if perf_counter() > end:
                return False

    def woke(self) -> None:
        """Learn from a wait that ended in blocking."""
        if perf_counter() - self._began < _LONGEST:
            self._budget = _LONGEST
        else:
            self._budget = self._budget / 2 if self._budget > _SHORTEST else 0.0
