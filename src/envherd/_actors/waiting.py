"""The learner's wait for items: its time limit, and the warning when each side waits for the other."""

from __future__ import annotations

from collections.abc import Collection
from time import monotonic

from envherd._actors.actor import AWAITING_WEIGHTS
from envherd._actors.feeds import Feed
from envherd._runtime import output
from envherd._runtime.group import Group
from envherd._runtime.options import check_seconds
from envherd._runtime.reports import spans


class Wait:
    """One call's wait for items."""

    def __init__(self, group: Group, timeout: float | None) -> None:
        if timeout is not None and timeout != 0:
            check_seconds("timeout", timeout)
        now = monotonic()
        self._group, self._timeout, self._in_time = group, timeout, True
        self._deadline = None if timeout is None else now + timeout
        self._warn_after = group.options.warn_after or float("inf")
        self._warn_at = now + self._warn_after

    def for_any(self, feeds: Collection[Feed]) -> None:
        """Wait a little for one of `feeds`, which have no item. Call it in a loop."""
        if not self._in_time:
            raise TimeoutError(f"nothing came from {_names(feeds)} within {self._timeout:g} seconds")
        for feed in feeds:
            if feed.next_tag in feed.inbox:  # it came while the others were looked at
                return
        self._in_time = self._group.wait([feed.worker for feed in feeds], self._deadline)
        if monotonic() < self._warn_at:
            return
        # The watchdog sees no stall in an actor that waits for the learner.
        if all(feed.process.status.stage == AWAITING_WEIGHTS and not feed.inbox for feed in feeds):
            self._warn_at = float("inf")
            output.warn(
                f"envherd: the learner has waited {self._warn_after:g} seconds for an item from {_names(feeds)}, "
                "waiting in turn for new weights. Call publish() before asking for more items. Still waiting."
            )


def _names(feeds: Collection[Feed]) -> str:
    return f"actor{'s' * (len(feeds) > 1)} {spans(feed.worker.index for feed in feeds)}"
