"""The caller's side of one call of `evaluate`."""

from __future__ import annotations

import pickle
from collections import Counter

import numpy as np

from envherd._pool.dispatch import HEADER, Dispatcher, Lane
from envherd._pool.episodes import ENV_STAGE, VERSION_SIZE
from envherd._runtime.channel import Payload
from envherd._runtime.group import Group
from envherd._runtime.reports import Failure

# Short episodes go out in runs of about so many seconds, so that the caller takes little of the workers' cores. No run
# is more than a share of what is left for each worker, so that all finish together. A remote worker idles for
# milliseconds between runs, so its runs are longer.
_LOCAL_RUNS, _REMOTE_RUNS = (0.02, 1 / 8), (0.25, 1 / 3)


class Generation(Dispatcher[range]):
    """Fills `returns` and `lengths`, which are flat. A job is a run of places in them."""

    def __init__(self, group: Group, version: int, count: int) -> None:
        super().__init__(group)
        self.returns, self.lengths = np.zeros(count), np.zeros(count, np.int64)
        self.done, self._next, self._count = 0, 0, count
        self._seconds = 0.0
        self._run_seconds, self._share = _LOCAL_RUNS if group.shares_memory else _REMOTE_RUNS
        self._version = version.to_bytes(VERSION_SIZE, "little")
        self._losses: Counter[tuple[str, str]] = Counter()

    def next_job(self) -> range | None:
        left = self._count - self._next
        if not left:
            return None
        # No longer than all the episodes seen so far, whose pace is then a fair guide.
        timely = min(self.done, self._run_seconds * self.done / max(self._seconds, 1e-9))
        run = range(self._next, self._next + max(1, int(min(timely, left * self._share / len(self.lanes)))))
        self._next = run.stop
        return run

    def request(self, job: range, tag: int) -> bytes:
        return HEADER.pack(tag, job.start, job.stop) + self._version

    def finished(self, job: range, answer: Payload) -> None:
        self.returns[job.start : job.stop], self.lengths[job.start : job.stop], seconds = pickle.loads(answer)
        self._seconds += seconds
        self.done += len(job)

    def raised(self, lane: Lane[range], job: range, failure: Failure) -> None:
        if not failure.stage.startswith(ENV_STAGE):  # a policy would do the same in a new worker
            raise failure.error()
        self.clear(lane)
        self.lost(lane, job, failure)

    def lost(self, lane: Lane[range], job: range | None, failure: Failure) -> None:
        allowed, episode = self.group.options.max_restarts, (failure.subject, failure.stage)
        self._losses[episode] += bool(failure.subject)
        losses = self._losses[episode]
        if losses > allowed > 0:
            refusal: str | None = f"That is more than max_restarts={allowed} allows."
        else:
            refusal = self.group.restart(lane.worker, failure)
        if refusal is not None:
            again = f"This episode of {failure.subject} has failed {losses} times. " * (losses > 1)
            raise failure.error(remark=again + refusal)
        if job is not None:  # one by one, so that a second loss costs no other episode
            self.again.extendleft(range(place, place + 1) for place in reversed(job))
