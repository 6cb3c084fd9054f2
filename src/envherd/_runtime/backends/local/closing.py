"""The wait for workers to close by themselves, before the launcher uses force."""

from __future__ import annotations

from collections.abc import Callable, Collection
from time import monotonic
from typing import Any

from envherd._runtime.backends.interface import CLOSE_PATIENCE
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Death, Failure, Kind
from envherd._runtime.ipc.status import CLOSING
from envherd._runtime.system.interface import STDERR, Launcher, OutputSink

# From the interrupt of a worker that is stuck in a request, until it is killed unless it has begun to close.
_INTERRUPT_WAIT = 2.5


def await_closing(
    processes: Collection[Any], listen: Callable[[float], object], launcher: Launcher, sink: OutputSink, grace: float
) -> float:
    """Returns the grace that is left. `listen(seconds)` takes the workers that end out of `processes`.

    A worker that is saving a video gets all of `grace`. One that is stuck in a request does not.
    """
    began = monotonic()

    def wait_until(moment: float) -> None:
        while processes and (left := began + moment - monotonic()) > 0:
            listen(min(left, 0.1))

    def stuck() -> list[int]:
        return [process.process_id for process in processes if not process.status.words[CLOSING]]

    if grace <= CLOSE_PATIENCE + _INTERRUPT_WAIT:
        return grace
    wait_until(CLOSE_PATIENCE)
    slow = [process for process in processes if process.status.words[CLOSING]]
    dumps = launcher.stack_dumps([process.process_id for process in slow]) if slow else []
    failures = [
        Failure(
            Kind.CLOSING,
            each.index,
            each.pid,
            label="",
            place=each.status.place(),
            starting=False,
            death=Death(dump=dump),
            limit=grace,
            warn_after=CLOSE_PATIENCE,
        )
        for each, dump in zip(slow, dumps, strict=True)
    ]
    if failures:
        sink(-1, STDERR, f"envherd: {messages.describe(failures[0], failures[1:])}\n".encode())
    for process_id in stuck():
        launcher.interrupt(process_id)
    wait_until(CLOSE_PATIENCE + _INTERRUPT_WAIT)
    for process_id in stuck():
        launcher.stop(process_id, 0)
    wait_until(grace - CLOSE_PATIENCE)
    return CLOSE_PATIENCE
