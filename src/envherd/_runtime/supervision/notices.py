"""Tells the user's `on_restart` of each restart, once the new process is ready or has failed too."""

from __future__ import annotations

import dataclasses
import logging
from collections import deque
from collections.abc import Callable

from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.supervision.handle import WorkerHandle

log = logging.getLogger("envherd")


@dataclasses.dataclass(frozen=True)
class Restart:
    """What `on_restart` is given.

    A vector env calls `on_restart` just before the call that met the failure returns, so it may use the envs.

    Attributes:
        worker: the worker's index.
        envs: the envs that it holds.
        error: the exception that would have been raised; None if the worker was replaced for its memory,
            or after Ctrl-C.
        restarts: how often this worker has now been restarted.
        recovered: the envs that are exactly where they were. The log says what became of the others.
    """

    worker: int
    envs: tuple[int, ...]
    error: BaseException | None
    restarts: int
    recovered: tuple[int, ...] = ()


class RestartNotices:
    """One group's notices.

    Attributes:
        due: those that `deliver` has yet to pass on.
        deferred: the front end calls `deliver` itself, when its call is over, so that the callback may use it.
    """

    def __init__(self, callback: Callable[[Restart], object] | None) -> None:
        self._callback = callback
        self.deferred = False
        self._open: dict[WorkerHandle, Restart] = {}
        self.due: deque[Restart] = deque()

    def begin(self, worker: WorkerHandle, failure: Failure | None) -> None:
        self.finish(worker, {})
        if self._callback is not None:
            error = None if failure is None else messages.as_error(failure)
            self._open[worker] = Restart(worker.index, tuple(worker.envs), error, worker.restarts)

    def finish(self, worker: WorkerHandle, replays: dict[int, str | None]) -> None:
        """`replays` has, for each env that was to be brought back, what became of it instead; None if it was."""
        for env, reason in replays.items():
            if reason is not None:
                log.warning("envherd: env %d %s.", env, reason)
        if worker in self._open:
            recovered = tuple(env for env, reason in replays.items() if reason is None)
            self.due.append(dataclasses.replace(self._open.pop(worker), recovered=recovered))

    def deliver(self, closing: bool = False) -> None:
        for worker in list(self._open) if closing else ():
            self.finish(worker, {})
        while self.due and self._callback is not None:
            self._callback(self.due.popleft())
