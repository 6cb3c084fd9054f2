"""Notices workers that make no progress."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from envherd._runtime.host import Host
from envherd._runtime.options import Options
from envherd._runtime.reports import Failure
from envherd._runtime.status import BEAT, DONE, ITEM, STEPS
from envherd._runtime.worker import Worker
from envherd.errors import WorkerTimeout


@dataclasses.dataclass
class _Stall:
    progress: tuple[object, ...]
    since: float
    warned: bool = False


def _progress(worker: Worker) -> tuple[object, ...]:
    process = worker.process
    if worker.starting:
        return (process,)
    words = process.status.words
    return process, words[DONE], words[ITEM], words[STEPS], words[BEAT], process.fed


class Watchdog:
    """Compares each busy worker's progress from one look to the next, so that a step pays for no clock.

    A stall is timed from the look that first saw it: a limit is never enforced early, and at most two
    intervals late. The caller's own pauses do not count, because nothing is owed during them.
    """

    def __init__(self, host: Host, options: Options) -> None:
        self._host, self._options = host, options
        self._stalls: dict[Worker, _Stall] = {}
        limits = (options.timeout, options.warn_after, options.start_timeout)
        self.interval = max(0.002, min([0.1, *(limit / 10 for limit in limits if limit is not None)]))

    def stalled_for(self, worker: Worker, now: float) -> float:
        stall = self._stalls.get(worker)
        return now - stall.since if stall is not None and stall.progress == _progress(worker) else 0.0

    def look(self, workers: Sequence[Worker], now: float) -> list[Failure]:
        """Kill the workers that are past their time limit, and set their `failure`. Returns those to warn of."""
        overdue: list[tuple[Worker, _Stall, bool]] = []
        for worker in workers:
            if not worker.busy:
                self._stalls.pop(worker, None)
                continue
            stall, progress = self._stalls.get(worker), _progress(worker)
            if stall is None or stall.progress != progress:
                stall = self._stalls[worker] = _Stall(progress, worker.spawned if worker.starting else now)
            limit = self._options.start_timeout if worker.starting else self._options.timeout
            if limit is not None and now - stall.since > limit:
                overdue.append((worker, stall, True))
            elif not stall.warned and now - stall.since > (self._options.warn_after or float("inf")):
                overdue.append((worker, stall, False))
        if not overdue:
            return []
        slow = []
        snapshots = self._host.snapshots([worker.process for worker, _, _ in overdue])
        for (worker, stall, fatal), snapshot in zip(overdue, snapshots, strict=True):
            if not worker.busy or _progress(worker) != stall.progress:
                continue
            option = "start_timeout" if worker.starting else "timeout"
            limit = getattr(self._options, option)
            if fatal:
                what = f"was killed after {option}={limit:g} seconds without an answer"
                advice = f"If it is only slow, raise {option}=."
                worker.failure = worker.mishap(what, kind=WorkerTimeout, snapshot=snapshot, advice=advice)
                self._host.stop(worker.process, 0)
            else:
                stall.warned = True
                what = f"has not answered for {self._options.warn_after:g} seconds"
                advice = "Still waiting. " + (
                    "To have it killed, pass timeout=." if limit is None else f"It is killed at {option}={limit:g}."
                )
                slow.append(
                    worker.mishap(what, snapshot=snapshot, advice=f"{advice} warn_after= sets when this is said.")
                )
        return slow
