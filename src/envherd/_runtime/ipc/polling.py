"""The first, short part of every wait: poll, and yield the core between polls.

A waiter polls less when waits are long or workers outnumber cores, and not at all beside a process that does not yield
back. Then it blocks.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from envherd._runtime import system

# Waking a blocked process costs tens of microseconds, which is worth saving only on short waits.
_MAX_TURNS = 2048
_FEWEST_TURNS = 16
_TURNS_PER_LOOK = 128
_SHORT_WAIT = 2.5e-3
# To yield to a process that does not yield back costs a whole time slice, where a blocked process that is
# woken goes first. A turn that lasts as long as a slice suspends polling, for longer each time it recurs.
_TIME_SLICE = 1.5e-3
_MAX_SPIN_BACKOFF = 1.0


class Poller:
    """Decides how long to poll, from how recent waits went.

    Polling is counted in turns and not in seconds: a turn in which another worker had the core wastes nothing.

    Attributes:
        turns: how often to yield before blocking. Hot loops iterate over it themselves.
        too_long: a turn of more seconds than this went to another program, or to our own at work. Unless they
            know that it was the latter, they call `starved`.
    """

    def __init__(self) -> None:
        self.adapt(1)
        self._began = self._spin_backoff = self._resume_at = 0.0

    def adapt(self, workers_per_core: float) -> None:
        """The more processes poll on a core, the fewer turns each gets, and the longer a short wait is."""
        load = max(1.0, workers_per_core)
        self.turns = self._all_turns = range(max(_FEWEST_TURNS, int(_MAX_TURNS / load**2)))
        stretch = max(1.0, load / 4)
        self._short_wait = _SHORT_WAIT * stretch
        self.too_long = _TIME_SLICE * stretch

    def turn_off(self) -> None:
        self.turns = self._all_turns = range(0)

    def poll(self, arrived: Callable[[], bool], has_news: Callable[[], bool] = lambda: False) -> bool:
        """Poll until `arrived()`, or `has_news()`, which costs more and is asked seldom. On False the caller blocks."""
        if arrived():
            return True
        for turn in self.turns:
            began = perf_counter()
            system.machine.yield_core()
            starved = perf_counter() - began > self.too_long
            found = arrived()
            if starved:
                self.starved(began)
                return found
            if found or (turn and not turn % _TURNS_PER_LOOK and has_news()):
                return True
        return False

    def starved(self, began: float) -> None:
        """Stop polling for a while."""
        now = perf_counter()
        again = began - self._resume_at < 2 * self.too_long
        self._spin_backoff = min(_MAX_SPIN_BACKOFF, 4 * self._spin_backoff if again else self.too_long)
        self.turns = range(0)
        self._resume_at = now + self._spin_backoff

    def blocking(self) -> None:
        self._began = perf_counter()

    def woke(self) -> None:
        """Learn from a wait that polling did not end."""
        now = perf_counter()
        if now - self._began >= self._short_wait:
            self.turns = range(len(self.turns) // 2)
        elif now >= self._resume_at:
            if not self.turns and self._began < self._resume_at + _MAX_SPIN_BACKOFF:
                self._resume_at = now
            self.turns = self._all_turns
