"""The watching half of a `Group`: it waits for workers, and learns what becomes of them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from time import monotonic
from typing import Any

from envherd._runtime import output
from envherd._runtime.channel import READY, START_FAILED, WARNING
from envherd._runtime.host import Death, Host
from envherd._runtime.interrupts import uninterrupted
from envherd._runtime.options import Options
from envherd._runtime.stats import Stats, WorkerStats
from envherd._runtime.throttle import Throttle
from envherd._runtime.watchdog import Watchdog
from envherd._runtime.worker import Worker
from envherd.errors import WorkerError

# How long to wait for a worker that is still at a request which Ctrl-C or an error cut short.
_PATIENCE = 3.0


class Supervisor:
    """Keeps each worker's `ready` and `failure` up to date. It has no thread: it works while the caller waits."""

    def __init__(self, host: Host, options: Options) -> None:
        self.options = options
        self.workers: list[Worker] = []
        self._host, self._news = host, host.news
        self._watchdog = Watchdog(host, options)
        self._throttle: Throttle | None = None
        self._pinned = False
        self._next_look = 0.0
        self._warned: dict[Any, Any] = {}
        self._owner = os.getpid()
        self._closed_at: float | None = None

    def wait(self, workers: Sequence[Worker], deadline: float | None = None, polled: bool = False) -> bool:
        """Supervise, and wait a little for one of `workers` to send something. False once `deadline` is past.

        Call it in a loop, and look at each worker's `inbox` and `failure` between calls.
        """
        self.check_open()
        now = monotonic()
        if self._news or now >= self._next_look:
            self.supervise()
        else:
            if self._throttle is not None:
                workers = [*workers, *self._throttle.release()]
            until = self._next_look if deadline is None else min(deadline, self._next_look)
            self._host.block([worker.process for worker in workers], max(0.0, until - now), polled)
            if self._news:
                self._read_news()
        return deadline is None or now < deadline

    def wake(self) -> None:
        """From any thread: end the present or next `wait`."""
        self._host.wake()

    def stragglers(self) -> list[Worker]:
        """Give the workers a moment to finish the requests that were given up on. Returns those that do not."""
        deadline = monotonic() + _PATIENCE
        self.supervise()
        while (stuck := [each for each in self.workers if each.ready and each.busy]) and self.wait(stuck, deadline):
            pass
        return stuck

    def keep_watch(self) -> None:
        """Supervise if it is time to. For a caller that may find its answers without ever having to `wait`."""
        if self._news or monotonic() >= self._next_look:
            self.supervise()

    def supervise(self) -> None:
        """Look at every worker now, without waiting."""
        self._host.refresh()
        self._read_news()
        with uninterrupted():
            slow = self._watchdog.look(self.workers, monotonic())
        self._next_look = monotonic() + self._watchdog.interval
        for worker in self.workers:
            worker.drop_unwanted()
        if slow:
            output.warn(f"envherd: {slow[0].describe(slow[1:])}")

    def _read_news(self) -> None:
        while self._news:
            process, kind, body = self._news[0]
            if kind == WARNING and not isinstance(body, Death):
                self._news.popleft()
                output.rewarn(body, self._warned)
                continue
            with uninterrupted():
                self._news.popleft()
                worker = next((each for each in self.workers if each.process is process), None)
                if worker is None or worker.failure is not None:
                    continue
                if isinstance(body, Death):
                    details = {
                        "snapshot": body.snapshot,
                        "advice": body.cause,
                        "out_of_memory": body.out_of_memory,
                    }
                    worker.failure = worker.mishap(body.what, **details)
                elif kind == START_FAILED:
                    worker.failure = worker.exception(body)
                elif kind == READY:
                    worker.ready, worker.start_failures = True, 0
                    self._pin(worker)

    def pin(self) -> None:
        """Give each worker a core of its own, now and after restarts, if there is exactly one for each."""
        self._pinned = self.options.threads_per_worker == 1
        for worker in self.workers:
            self._pin(worker)

    def _pin(self, worker: Worker) -> None:
        if self._pinned:
            self._host.pin(worker.process, worker.index, len(self.workers))

    def stats(self) -> Stats:
        """A row for each worker."""
        closed = self._closed_at is not None
        if not closed:
            self.check_open()
            self.supervise()
        now = self._closed_at or monotonic()
        return Stats(
            WorkerStats.of(
                worker,
                now,
                self._watchdog.stalled_for(worker, now),
                self._host.memory(worker.process),
                closed,
            )
            for worker in self.workers
        )

    def check_open(self) -> None:
        if self._closed_at is not None:
            raise WorkerError("the workers have been closed")
        if os.getpid() != self._owner:
            raise WorkerError(f"these workers belong to process {self._owner}: a forked child must start its own")
