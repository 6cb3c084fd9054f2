"""Starts a group's first workers, and starts them again from a snapshot if they lack something of the program's."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, Protocol

from envherd._runtime.diagnostics import messages
from envherd._runtime.inheriting.arrival import Arrival, FallBack
from envherd._runtime.options import Options
from envherd._runtime.serialization import pickling
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.worker.serving import Idle


class StartingGroup(Protocol):
    """See `WorkerGroup`."""

    options: Options

    def start(self, specs: list[bytes]) -> list[WorkerHandle]: ...

    def inspect(self, workers: list[WorkerHandle], method: str, *arguments: object) -> list[Any]: ...

    def new_probe(self, options: Options) -> StartingGroup: ...

    def end_workers(self) -> None: ...

    def fall_back(self, found: FallBack) -> None: ...

    def close(self, grace: float | None = None) -> None: ...


def start_and_compare(
    group: StartingGroup, add: Callable[[], list[WorkerHandle]], arrival: Arrival
) -> list[WorkerHandle]:
    """`add` starts the workers, and waits until they are ready."""
    # The program's hash seed is unknown. One unlike the workers' shows which values depend on it.
    control = functools.partial(_probe, group, {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "1"})
    try:
        added = add()
    except Exception as error:
        failure = messages.failure_of(error)
        if failure is None or failure.raised is None:
            raise
        # A missing setting may be why. That worker is gone, so another interpreter stands in for it.
        group.end_workers()
        found = arrival.compare([], functools.partial(_probe, group, group.options.variables_for(0)), control)
        if found is None:
            if remark := arrival.remark():
                messages.add_note(error, remark)
            raise
    else:
        first = added[:1]
        (classes,) = group.inspect(first, "classes")
        found = arrival.compare(classes, lambda *given: group.inspect(first, "report", *given)[0], control)
        if found is None:
            arrival.report(functools.partial(group.inspect, added, "watch"))
            return added
        group.end_workers()
    group.fall_back(found)
    return add()


def _probe(group: StartingGroup, variables: dict[str, str] | None, *arguments: object) -> Any:
    """What `Inspection.report` gives in a new interpreter on this machine. None if that fails."""
    probe = group.new_probe(Options(start_timeout=group.options.start_timeout, warn_after=None, env_vars=variables))
    try:
        with contextlib.suppress(Exception):
            return probe.inspect(probe.start([pickling.dumps((Idle, ()))]), "report", *arguments)[0]
    finally:
        probe.close(1.0)
    return None
