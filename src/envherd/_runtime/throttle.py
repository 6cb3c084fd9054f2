"""Keeps more than a given number of workers from being busy at once."""

from __future__ import annotations

from collections.abc import Sequence

from envherd._runtime.worker import Worker


class Throttle:
    """Holds requests back, in order, until few enough workers owe an answer."""

    def __init__(self, most: int, workers: Sequence[Worker]) -> None:
        self._most, self._workers = most, workers
        self._held: dict[tuple[Worker, int], None] = {}

    def hold(self, worker: Worker, tag: int) -> None:
        self._held[worker, tag] = None

    def release(self) -> list[Worker]:
        """Send what may go. Returns the workers that owe an answer."""
        owing = [
            worker
            for worker in self._workers
            if worker.failure is None and worker.last_sent in worker.requests and worker.last_sent not in worker.inbox
        ]
        for worker, tag in list(self._held):
            if tag in worker.requests:
                if worker not in owing:
                    if len(owing) >= self._most:
                        continue
                    owing.append(worker)
                worker.process.send(worker.requests[tag][0], tag, worker.requests[tag][1])
                worker.last_sent = tag
            del self._held[worker, tag]
        return owing
