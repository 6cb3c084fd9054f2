"""Notices workers that make no progress."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from envherd._runtime.backends.interface import Backend
from envherd._runtime.diagnostics.failure import Death, Failure, Kind
from envherd._runtime.ipc.status import BEAT, DONE, ITEM, PART, STEPS
from envherd._runtime.options import Options
from envherd._runtime.supervision.handle import WorkerHandle


@dataclasses.dataclass
class _Stall:
    progress: tuple[object, ...]
    since: float
    warned: bool = False


def _progress(worker: WorkerHandle) -> tuple[object, ...]:
    process = worker.process
    words = worker.process.status.words
    if worker.starting:
        return process, words[PART], words[BEAT]
    return process, words[DONE], words[ITEM], words[STEPS], words[BEAT], process.fed


class Watchdog:
    """Compares each busy worker's progress from one look to the next, so that a step pays for no clock.

    A stall is timed from the look that first saw it: a limit is never enforced early, and at most two
    intervals late. The caller's own pauses do not count, because nothing is owed during them.
    """

    def __init__(self, backend: Backend, options: Options) -> None:
        self._backend = backend
        self._options = options
        self._stalls: dict[WorkerHandle, _Stall] = {}
        limits = (options.timeout, options.warn_after, options.start_timeout)
        self.interval = max(0.002, min([0.1, *(limit / 10 for limit in limits if limit is not None)]))

    def stalled_for(self, worker: WorkerHandle, now: float) -> float:
        stall = self._stalls.get(worker)
        return now - stall.since if stall is not None and stall.progress == _progress(worker) else 0.0

    def pause(self, workers: Sequence[WorkerHandle], seconds: float) -> None:
        """Do not count the last `seconds` against anyone."""
        for stall in self._stalls.values():
            stall.since += seconds
        for worker in workers:
            worker.spawned += seconds

    def _limit(self, worker: WorkerHandle) -> float | None:
        """A replay is part of a start, but may be of any length, so each of its steps is timed as a step."""
        building = worker.starting and not worker.process.status.words[PART]
        return self._options.start_timeout if building else self._options.timeout

    def look(self, workers: Sequence[WorkerHandle], now: float) -> list[Failure]:
        """Kill the workers that are past their time limit, and set their `failure`. Returns those to warn of."""
        overdue: list[tuple[WorkerHandle, _Stall, bool]] = []
        for worker in workers:
            if not worker.busy:
                self._stalls.pop(worker, None)
                continue
            stall = self._stalls.get(worker)
            progress = _progress(worker)
            if stall is None or stall.progress != progress:
                untouched = worker.starting and not any(progress[1:])
                stall = self._stalls[worker] = _Stall(progress, worker.spawned if untouched else now)
            limit = self._limit(worker)
            if limit is not None and now - stall.since > limit:
                overdue.append((worker, stall, True))
            elif not stall.warned and now - stall.since > (self._options.warn_after or float("inf")):
                overdue.append((worker, stall, False))
        if not overdue:
            return []
        slow = []
        stack_dumps = self._backend.stack_dumps([worker.process for worker, _, _ in overdue])
        for (worker, stall, fatal), dump in zip(overdue, stack_dumps, strict=True):
            if not worker.busy or _progress(worker) != stall.progress:
                continue
            details = {"death": Death(dump=dump), "limit": self._limit(worker), "warn_after": self._options.warn_after}
            if fatal:
                worker.failure = worker.failure_now(Kind.TIMED_OUT, **details)
                self._backend.stop(worker.process, 0)
            else:
                stall.warned = True
                slow.append(worker.failure_now(Kind.SLOW, **details))
        return slow
