"""The watching half of a `WorkerGroup`: it waits for workers, and learns what becomes of them."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

from envherd._runtime.backends.interface import Backend
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Death, Kind
from envherd._runtime.ipc.channel import CARRIED, DEBUG, READY, START_FAILED, WARNING
from envherd._runtime.options import Options
from envherd._runtime.supervision.debugging import DebugConsole
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.limits.watchdog import Watchdog
from envherd._runtime.supervision.notices import RestartNotices
from envherd._runtime.supervision.requests import PendingRequests
from envherd._runtime.supervision.stats import Stats, WorkerStats
from envherd._runtime.system.interrupts import uninterrupted
from envherd._runtime.worker import output
from envherd.errors import WorkerError

_PACE = 0.002  # seconds from one look at starting or closing workers to the next


class Supervisor:
    """Keeps each worker's `ready` and `failure` up to date. It has no thread: it works while the caller waits.

    Attributes:
        revision: grows whenever a worker may have become ready or been lost. Until then, there is no need to look.
    """

    def __init__(self, backend: Backend, options: Options) -> None:
        self.options = options
        self.workers: list[WorkerHandle] = []
        self.revision = 0
        self._is_quiet = False  # if it is, the workers' warnings are dropped
        self._use(backend)
        self.requests = PendingRequests(self.workers)
        self.notices = RestartNotices(options.on_restart)
        self._debugged_at: float | None = None
        self._pinned = False
        self._next_look = self._paused = 0.0
        # The settings that workers have taken on as they started, as an ordered set.
        self._carried: dict[str, None] = {}
        self._warned: dict[Any, Any] = {}
        self._said: set[str] = set()
        self._owner = os.getpid()
        self._closed_at: float | None = None

    def _use(self, backend: Backend) -> None:
        self._backend = backend
        self._events = backend.events
        self._watchdog = Watchdog(backend, self.options)
        self._console = DebugConsole(backend)

    def wait_until(
        self, awaited: Callable[[], Sequence[WorkerHandle] | None], deadline: float | None = None, poll: bool = True
    ) -> bool:
        """The one wait loop. Supervise until `awaited()` returns None; or return False once `deadline` is past.

        `awaited` looks at what has come, and returns the workers whose next message it wants to be called for. It
        is also called after any event or `wake`, and at least ten times a second. Without `poll` the wait blocks at
        once, and leaves the cores to the workers.
        """
        in_time, paused = True, self._paused
        try:
            self.keep_watch()
            while (workers := awaited()) is not None:
                if not in_time:
                    return False
                self.check_open()
                now = monotonic()
                if deadline is not None:
                    deadline, paused = deadline + self._paused - paused, self._paused
                in_time = deadline is None or now < deadline
                self.wait_once(workers, now, deadline, poll)
            self._read_events()
        except KeyboardInterrupt:
            self.note_interrupt()
            raise
        return True

    def wait_once(
        self, workers: Sequence[WorkerHandle], now: float, deadline: float | None = None, poll: bool = True
    ) -> None:
        """One turn of `wait_until`, for a caller that has just kept watch and whose wait is likely to be short."""
        if self._events or now >= self._next_look:
            self.supervise()
            return
        until = self._next_look if deadline is None else min(deadline, self._next_look)
        processes = [worker.process for worker in (*workers, *self.requests.release())]
        self._backend.block(processes, max(0.0, until - now), not poll)
        self._read_events()

    @contextlib.contextmanager
    def sleeping_inside(self, manager: contextlib.AbstractContextManager[object]) -> Iterator[None]:
        """Within this block, a wait for local workers enters `manager` for as long as it sleeps."""
        before = self._backend.while_asleep
        self._backend.while_asleep = manager
        try:
            yield
        finally:
            self._backend.while_asleep = before

    @property
    def has_events(self) -> bool:
        """Whether a notice or a death has come that the next wait has yet to read."""
        return bool(self._events)

    def wait_for_a_core(self, recent: list[WorkerHandle], patience: float) -> None:
        """Wait until few of the `recent` workers still compute, but at most `patience` seconds. Removes the others.

        When a hundred workers start or end at once, a thread that wakes is kept from a core for tens of milliseconds.
        With two to a core it is not, and the cores are still kept busy. A worker that only waits holds nobody up.
        """
        most = 2 * self._backend.cores()
        end = monotonic() + patience
        while len(recent) >= most:
            recent[:] = [worker for worker in recent if self._backend.is_computing(worker.process)]
            if len(recent) < most:
                return
            if monotonic() > end:
                del recent[0]
            else:
                self.wait_until(lambda: (), monotonic() + _PACE, poll=False)

    def note_interrupt(self) -> None:
        """Mark the workers that are at work now, for `WorkerGroup.recover`."""
        for worker in self.workers:
            worker.cut_short = worker.process.last_sent

    def wake(self) -> None:
        """From any thread: end the present or next turn of `wait_until`."""
        self._backend.wake()

    def keep_watch(self) -> None:
        """Supervise if it is time to. For a caller that may find its answers without ever having to wait."""
        self.check_open()
        if self._events or monotonic() >= self._next_look:
            self.supervise()

    def supervise(self) -> None:
        """Look at every worker now, without waiting."""
        self._backend.refresh()
        self._read_events()
        with uninterrupted():
            self.revision += 1
            slow = self._watchdog.look(self.workers, monotonic())
        self._next_look = monotonic() + self._watchdog.interval
        self.requests.drop_unwanted()
        if slow:
            output.warn(f"envherd: {messages.describe(slow[0], slow[1:])}")

    def _read_events(self) -> None:
        while self._events:
            process, kind, body = self._events[0]
            if kind == WARNING and not isinstance(body, Death):
                self._events.popleft()
                if not self._is_quiet:
                    output.rewarn(body, self._warned, self._said)
                continue
            with uninterrupted():
                self._events.popleft()
                worker = next((each for each in self.workers if each.process is process), None)
                if worker is None or worker.failure is not None:
                    continue
                self.revision += 1
                if isinstance(body, Death):
                    worker.failure = worker.failure_now(Kind.CRASHED, death=body)
                elif kind == CARRIED:
                    self._carried.update(dict.fromkeys(pickle.loads(body)))
                elif kind == DEBUG:
                    self._console.add(process, body)
                elif kind == START_FAILED:
                    worker.failure = worker.exception(body)
                elif kind == READY:
                    worker.ready, worker.start_failures = True, 0
                    self._pin(worker)
                    self.notices.finish(worker, pickle.loads(body) if body else {})
        if self._console.waiting or self._debugged_at is not None:
            self._debug()
        if self.notices.due and not self.notices.deferred:
            self.notices.deliver()

    def _debug(self) -> None:
        """Time limits pause while a worker's debugger has the terminal, at its prompt and in its commands."""
        began = self._debugged_at or monotonic()
        live = [worker.process for worker in self.workers if worker.failure is None]
        try:
            self._console.serve(live)
        finally:
            now = monotonic()
            self._debugged_at = now if self._console.is_held(live) else None
            self._paused += now - began
            self._watchdog.pause(self.workers, now - began)

    def pin(self) -> None:
        """Give each worker a core of its own, now and after restarts, if there is exactly one for each."""
        self._pinned = self.options.threads_per_worker == 1
        for worker in self.workers:
            self._pin(worker)

    def _pin(self, worker: WorkerHandle) -> None:
        if self._pinned:
            self._backend.pin(worker.process, worker.index, len(self.workers))

    def stats(self) -> Stats:
        """A row for each worker."""
        if self._closed_at is None:
            self.check_open()
            self.supervise()
        return self.stats_with(self.resident_memory())

    def resident_memory(self) -> dict[object, int | None]:
        """The bytes of each worker's present process."""
        return {worker.process: self._backend.memory(worker.process) for worker in self.workers}

    def stats_with(self, memory: Mapping[object, int | None]) -> Stats:
        """From any thread: `stats` with an earlier `resident_memory`, and without a new look at the workers."""
        now = self._closed_at or monotonic()
        return Stats(self._row(worker, now, memory) for worker in self.workers)

    def _row(self, worker: WorkerHandle, now: float, memory: Mapping[object, int | None]) -> WorkerStats:
        while True:
            process = worker.process
            status = process.status
            try:
                stalled = self._watchdog.stalled_for(worker, now)
                return WorkerStats.of(worker, now, stalled, memory.get(process), self._closed_at is not None)
            except ValueError:
                # Unless the supervising thread has let go of that status meanwhile, because its process has ended.
                if worker.process.status is status:
                    raise

    def check_open(self) -> None:
        if self._closed_at is not None:
            raise WorkerError("the workers have been closed")
        if os.getpid() != self._owner:
            raise WorkerError(f"these workers belong to process {self._owner}: a forked child must start its own")
