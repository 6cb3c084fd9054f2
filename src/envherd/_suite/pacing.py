"""Decides how many rows a call of the policy should get, and how long to wait for them.

This chooses a speed and never a result: each episode gets the same observations whichever rows are beside it.

With a policy that takes `P(n)` for `n` rows, and steps that take `S`, a round of all `n` live episodes takes

    P(n) + S                        as one batch, where the envs and the policy wait for each other;
    max(2 P(n/2), P(n/2) + S)       as two halves, of which one steps while the policy has the other.

A policy on a GPU costs the same for any `n`, so with quick steps one batch is twice as fast as two. With slow steps,
or a cost that grows with `n`, the halves win. Both times are measured as the evaluation goes.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

# A step that is quicker than this costs less than the messages of one more call, so there is nothing to overlap.
_QUICK_STEP = 0.0003
# The system times no shorter wait.
_SHORTEST_WAIT = 0.001
_REMEMBERED = 5


class Pace(NamedTuple):
    """A call gets at most `rows`. While it has fewer, it waits for any that is due within `patience` seconds."""

    rows: int
    patience: float


class PolicyTimes:
    """How long the policy has lately taken, by the number of rows."""

    def __init__(self) -> None:
        self._by_rows: dict[int, deque[float]] = {}
        self._latest: tuple[int, float] | None = None

    def note(self, rows: int, seconds: float) -> None:
        if rows not in self._by_rows:  # the first call with a new shape may compile, so it does not count
            self._by_rows[rows] = deque(maxlen=_REMEMBERED)
            return
        self._by_rows[rows].append(seconds)
        self._latest = rows, min(self._by_rows[rows])

    def _seconds(self, rows: int) -> float:
        """For a size that has not been timed this is the least that it could take, so that it gets tried."""
        if times := self._by_rows.get(rows):
            return min(times)
        if self._latest is None:
            return 0.0
        latest_rows, seconds = self._latest
        return seconds * min(1.0, rows / latest_rows)

    def pace(self, live: int, step_seconds: float) -> Pace:
        """For a task with `live` episodes, whose envs take `step_seconds` for a request."""
        half = math.ceil(live / 2)
        whole_seconds = self._seconds(live)
        half_seconds = self._seconds(half)
        if step_seconds > _QUICK_STEP and 2 * half_seconds <= whole_seconds + step_seconds:
            patience = half_seconds / 4
            return Pace(half, patience if patience >= _SHORTEST_WAIT else 0.0)
        # To wait for longer than a call takes would cost more than a second call for the late rows.
        return Pace(live, max(whole_seconds, _SHORTEST_WAIT))
