"""The learner's wait for items: its time limit, and the warning when each side waits for the other."""

from __future__ import annotations

from collections.abc import Callable, Collection
from time import monotonic

from envherd._actors.inboxes import ActorInbox
from envherd._runtime.diagnostics.messages import spans
from envherd._runtime.ipc.status import WAITING
from envherd._runtime.options import check_seconds
from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import WaitTimedOut
from envherd._runtime.worker import output


class Wait:
    """One call's wait for items."""

    def __init__(self, group: WorkerGroup, timeout: float | None) -> None:
        timeout = timeout if timeout == 0 else check_seconds("timeout", timeout)
        now = monotonic()
        self._group = group
        self._timeout = timeout
        self._deadline = None if timeout is None else now + timeout
        self._warn_after = group.options.warn_after or float("inf")
        self._warn_at = now + self._warn_after

    def until_none(self, late: Callable[[], Collection[ActorInbox]], give_way: Callable[[], object]) -> bool:
        """Wait until `late()`, the inboxes that lack an item, is empty. False if `give_way()` ends the wait first."""
        inboxes: Collection[ActorInbox] = ()

        def awaited() -> list[WorkerHandle] | None:
            nonlocal inboxes
            inboxes = late()
            if not inboxes or give_way():
                return None
            if any(inbox.next_id in inbox.items for inbox in inboxes):  # it came while the others were looked at
                self._group.wake()
            self._warn_of_deadlock(inboxes)
            return [inbox.worker for inbox in inboxes]

        if not self._group.wait_until(awaited, self._deadline):
            raise WaitTimedOut(f"nothing came from {_names(inboxes)} within {self._timeout:g} seconds")
        return not inboxes

    def _warn_of_deadlock(self, inboxes: Collection[ActorInbox]) -> None:
        if monotonic() < self._warn_at:
            return
        # The watchdog sees no stall in an actor that waits for the learner.
        if all(inbox.process.status.words[WAITING] and not inbox.items for inbox in inboxes):
            self._warn_at = float("inf")
            output.warn(
                f"envherd: the learner has waited {self._warn_after:g} seconds for an item from {_names(inboxes)}, "
                "waiting in turn for new weights. Call publish() before asking for more items. Still waiting."
            )


def _names(inboxes: Collection[ActorInbox]) -> str:
    return f"actor{'s' * (len(inboxes) > 1)} {spans(inbox.worker.index for inbox in inboxes)}"
