"""The caller's side of one call of `evaluate`."""

from __future__ import annotations

import pickle
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from envherd._jobs.send_ahead import HEADER, SendAheadScheduler, TimedSlot
from envherd._pool.episodes import VERSION_SIZE
from envherd._pool.progress import ProgressBar
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.supervision.group import WorkerGroup


class _Runs(NamedTuple):
    seconds: float
    share: float


# Short episodes go out in runs of about so many seconds, so that the caller takes little of the workers' cores. No run
# is more than a share of what is left for each worker, so that all finish together. A remote worker idles for
# milliseconds between runs, so its runs are longer.
_LOCAL_RUNS = _Runs(seconds=0.02, share=1 / 8)
_REMOTE_RUNS = _Runs(seconds=0.25, share=1 / 3)


class Generation(SendAheadScheduler[range]):
    """Fills `returns` and `lengths`, which have a row for each episode. A job is a run of places in them."""

    def __init__(self, group: WorkerGroup, version: int, count: int, bar: ProgressBar | None) -> None:
        super().__init__(group)
        self._bar = bar
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self._infos = [b""] * count
        self._count = count
        self._next = 0
        self.done = 0
        self._seconds = 0.0
        self._runs = _LOCAL_RUNS if group.shares_memory else _REMOTE_RUNS
        self._version = version.to_bytes(VERSION_SIZE, "little")
        self._losses: Counter[tuple[int | None, int]] = Counter()

    def infos(self, episodes: int) -> list[list[dict[str, Any]]]:
        found: list[Any] = [pickle.loads(data) if data else {} for data in self._infos]
        return [found[first : first + episodes] for first in range(0, self._count, episodes)]

    def go_on(self) -> bool:
        if self._bar is not None:
            self._bar.update(self.done)
        self.hand_out()
        return self.done < self._count

    def new_job(self) -> range | None:
        left = self._count - self._next
        if not left:
            return None
        # A run has no more episodes than have been played, so that their mean time is a fair guide to it.
        timely = min(self.done, self._runs.seconds * self.done / max(self._seconds, 1e-9))
        run = range(self._next, self._next + max(1, int(min(timely, left * self._runs.share / len(self.slots)))))
        self._next = run.stop
        return run

    def payload(self, job: range, request_id: int) -> bytes:
        return HEADER.pack(request_id, job.start, job.stop) + self._version

    def finished(self, job: range, answer: Payload) -> None:
        totals, lengths, infos, seconds = pickle.loads(answer)
        self._fit_returns({getattr(total, "shape", ()) for total in totals})
        self.returns[job.start : job.stop] = totals
        self.lengths[job.start : job.stop] = lengths
        self._infos[job.start : job.stop] = infos
        self._seconds += seconds
        self.done += len(job)

    def _fit_returns(self, shapes: set[tuple[int, ...]]) -> None:
        """The first episodes show whether returns are numbers or vectors."""
        if not self.done:
            self.returns = np.zeros((self._count, *min(shapes)))
        if other := shapes - {self.returns.shape[1:]}:
            raise ValueError(
                f"the env's rewards have the shape {self.returns.shape[1:]} in one episode and {min(other)} in "
                f"another. They must all have the shape of its reward_space, or all be numbers."
            )

    def lost(self, slot: TimedSlot[range], job: range | None, failure: Failure) -> None:
        episode = failure.place.item, failure.place.part
        if failure.place.item is not None:
            self._losses[episode] += 1
        losses = self._losses[episode]
        refusal = self.group.restart(slot.worker, failure, tries=losses - 1)
        if refusal is not None:
            again = f"This episode of {failure.place.subject} has failed {losses} times. " if losses > 1 else ""
            raise messages.as_error(self.group.annotate(failure), remark=again + refusal)
        if job is not None:  # one by one, so that a second loss costs no other episode
            self.again.extendleft(range(place, place + 1) for place in reversed(job))
