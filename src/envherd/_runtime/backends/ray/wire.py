"""What a call to a node carries, and what it brings back. Each process goes by its id."""

from __future__ import annotations

from typing import Any, NamedTuple

from envherd._runtime.diagnostics.failure import Death
from envherd._runtime.ipc.channel import Payload

# The name of one of the node's `do_` methods, then its arguments.
Command = tuple[Any, ...]


class NumberedCalls(NamedTuple):
    """Calls may overtake one another, so they are numbered.

    Attributes:
        hold: how many seconds the node may wait for something to report. A later call ends the wait.
        kept: the broadcast's versions, oldest first. The bytes of those that are new to the node come with the call.
    """

    number: int
    commands: list[Command]
    hold: float
    kept: list[int]


class NodeReport(NamedTuple):
    """All that has happened since the last report.

    Attributes:
        messages: (process_id, id, kind, payload) for the inboxes.
        states: (process_id, pid, fed, the bytes of its `Status`) where these have changed.
        answers: to the batch's questions, by ticket.
        active: workers are at work, so there will be more to report without being asked.
    """

    messages: list[tuple[int, int, int, Payload]]
    states: list[tuple[int, int | None, int, bytes]]
    events: list[tuple[int, int, Payload | Death]]
    output: list[tuple[int, int, bytes]]
    answers: dict[int, Any]
    active: bool
