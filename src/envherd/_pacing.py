"""The loop that decides when to call a policy, and on which rows. `evaluate_policy` and `Collector` both run it.

A row is one env's place in a call. The loop chooses a speed and never a result: each env gets the same observations
whichever rows are beside it.

With a policy that takes `P(n)` for `n` rows, and steps that take `S`, a round of all `n` live rows takes

    P(n) + the slowest S            as one batch, where the envs and the policy wait for each other;
    max(2 P(n/2), P(n/2) + S)       as two halves, of which one steps while the policy has the other.

A policy on a GPU costs the same for any `n`, so with quick steps one batch is twice as fast as two. With slow steps,
or a cost that grows with `n`, the halves win. Both times are measured as the loop goes.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

Row = TypeVar("Row")

# A step that is quicker than this costs less than the messages of one more call, so there is nothing to overlap.
_QUICK_STEP = 0.0003
# The operating system cannot time a shorter wait than this.
_SHORTEST_WAIT = 0.001
_REMEMBERED = 5
_SMOOTHING = 16


class Pace(NamedTuple):
    """A call gets at most `rows`. While it has fewer, it waits for any that is due within `patience` seconds."""

    rows: int
    patience: float


class PolicyTimes:
    """How long the policy has lately taken, by the number of rows."""

    def __init__(self) -> None:
        self._by_rows: dict[int, deque[float]] = {}
        self._latest: tuple[int, float] | None = None
        self._least = math.inf
        # A running mean of the slowest step's seconds. It takes one value for each call of the policy.
        self._slowest_step = 0.0
        self._is_news = False  # the policy has been called since that mean last took a value

    def note(self, rows: int, seconds: float) -> None:
        self._is_news = True
        if rows not in self._by_rows:  # the first call with a new shape may compile, so it does not count
            self._by_rows[rows] = deque(maxlen=_REMEMBERED)
            return
        self._by_rows[rows].append(seconds)
        self._latest = rows, min(self._by_rows[rows])
        self._least = min(self._least, seconds)

    def _seconds(self, rows: int) -> float:
        """For a size that has not been timed this is the least that it could take, so that it gets tried."""
        if times := self._by_rows.get(rows):
            return min(times)
        if self._latest is None:
            return 0.0
        latest_rows, seconds = self._latest
        return seconds * min(1.0, rows / latest_rows)

    def pace(self, live: int, step_seconds: Sequence[float]) -> Pace:
        """For `live` rows, whose last steps took `step_seconds`."""
        half = math.ceil(live / 2)
        whole_seconds = self._seconds(live)
        half_seconds = self._seconds(half)
        usual = statistics.median(step_seconds) if step_seconds else 0.0
        # One batch waits for its slowest step, but for no longer than its patience.
        slowest = min(max(step_seconds, default=0.0), usual + whole_seconds)
        if self._is_news:
            self._slowest_step += (slowest - self._slowest_step) / _SMOOTHING
            self._is_news = False
        if usual > _QUICK_STEP and 2 * half_seconds <= whole_seconds + max(usual, self._slowest_step):
            # Waiting can save only what a call costs whatever its rows, and no call was quicker than that.
            patience = min(half_seconds, self._least) / 4
            return Pace(half, patience if patience >= _SHORTEST_WAIT else 0.0)
        # To wait for longer than a call takes would cost more than a second call for the late rows.
        return Pace(live, max(whole_seconds, _SHORTEST_WAIT))


@dataclasses.dataclass
class Candidates(Generic[Row]):
    """The live rows that may share a call.

    Attributes:
        ready: those that wait for an action, the most urgent first.
        due: for each of the others, when it should be ready, by `monotonic`. Infinity if nobody can tell.
        step_seconds: how long the last step took, for each row that has taken one.
    """

    ready: list[Row]
    due: list[float]
    step_seconds: list[float]


class Rows(Protocol[Row]):
    """What a front end gives the loop."""

    def look(self) -> Iterable[Candidates[Row]] | None:
        """Take in what the envs have given, without waiting. Earlier candidates go first. None ends the loop."""

    def act(self, rows: list[Row]) -> Any:
        """Call the policy, and return its actions once they are on the CPU."""

    def send(self, rows: list[Row], actions: Any) -> None:
        """Begin these rows' steps."""

    def wait(self, deadline: float | None) -> None:
        """Wait until there may be something new to look at, or until `deadline`."""


def serve(rows: Rows[Row], times: PolicyTimes) -> None:
    """Call the policy until `rows.look` says that it is over."""
    while (candidates := rows.look()) is not None:
        chosen, deadline = _choose(candidates, times)
        if not chosen:
            rows.wait(deadline)
            continue
        began = monotonic()
        actions = rows.act(chosen)
        times.note(len(chosen), monotonic() - began)
        rows.send(chosen, actions)


def _choose(candidates: Iterable[Candidates[Row]], times: PolicyTimes) -> tuple[list[Row], float | None]:
    """The rows to call the policy for now; or none, and until when to wait for more."""
    now = monotonic()
    for each in candidates:
        pace = times.pace(len(each.ready) + len(each.due), each.step_seconds)
        if len(each.ready) < pace.rows and (near := [due for due in each.due if abs(due - now) < pace.patience]):
            return [], max(near) + pace.patience
        if each.ready:
            return each.ready[: pace.rows], None
    return [], None
