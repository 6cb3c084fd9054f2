"""The first, short part of every wait: poll, and yield the core between polls."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from envherd._runtime import system

# Waking a blocked process costs tens of microseconds, which is worth saving only on short waits.
_MOST_TURNS, _FEWEST_TURNS = 256, 16
_SHORT_WAIT = 600e-6


class Poller:
    """Decides how long to poll, from how recent waits went.

    Polling is counted in turns and not in seconds: a turn in which another worker had the core wastes nothing.

    Attributes:
        turns: how often to yield before blocking. Hot loops iterate over it themselves.
    """

    def __init__(self) -> None:
        self.crowd(1)
        self._began = 0.0

    def crowd(self, workers_per_core: float) -> None:
        """The more processes poll on a core, the fewer turns each gets, and the longer a short wait is."""
        crowd = max(1.0, workers_per_core)
        self.turns = self._all_turns = range(max(_FEWEST_TURNS, int(_MOST_TURNS / crowd)))
        self._short_wait = _SHORT_WAIT * max(1.0, crowd / 4)

    def poll(self, arrived: Callable[[], bool]) -> bool:
        """Poll until `arrived()`. On False the caller blocks."""
        if arrived():
            return True
        for _ in self.turns:
            system.yield_core()
            if arrived():
                return True
        return False

    def blocking(self) -> None:
        self._began = perf_counter()

    def woke(self) -> None:
        """Learn from a wait that polling did not end."""
        short = perf_counter() - self._began < self._short_wait
        self.turns = self._all_turns if short else range(len(self.turns) // 2)
