"""The thread behind a pool: it alone touches the workers, and it settles every future that it is given."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
import threading
from collections import deque
from concurrent.futures import BrokenExecutor, CancelledError, Future, InvalidStateError
from typing import Any

from envherd._jobs.send_ahead import HEADER, SendAheadScheduler, TimedSlot
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.stats import Stats
from envherd._runtime.supervision.thread import SupervisingThread
from envherd.errors import WorkerError

# A task is not blamed if its worker dies before beginning it. After so many such deaths in a row it is, for it may
# be too large to receive.
_MAX_FALSE_STARTS = 3
_GRACE_FOR_TASKS = 0.5


class BrokenPool(WorkerError, BrokenExecutor):
    """The pool has no worker left."""


@dataclasses.dataclass(eq=False, slots=True)
class Task:
    """One call of `submit`.

    Attributes:
        losses: how many lost workers have been blamed on it. They count against `retries`.
        false_starts: how many workers in a row were lost before they began it.
    """

    number: int
    future: Future[Any]
    function: PickledCode
    arguments: bytes | PickledCode
    losses: int = 0
    false_starts: int = 0


def _fail(future: Future[Any], error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_exception(error)


class PoolThread(SendAheadScheduler[Task], SupervisingThread):
    """Other threads call `add`, `stats`, `stop` and `join`.

    Attributes:
        cancelling: set it before `stop`, to drop the tasks that have not begun.
    """

    def __init__(self, group: WorkerGroup, retries: int, max_tasks: int | None) -> None:
        SendAheadScheduler.__init__(self, group, max_tasks)
        SupervisingThread.__init__(self, "envherd-pool")
        self.cancelling = False
        self._retries = retries
        self._waiting: deque[Task] = deque()
        self._questions: deque[Future[Stats]] = deque()
        self._lock = threading.RLock()  # nothing is queued once the thread has taken its last look
        self._over = False
        self._broken: BaseException | None = None
        self.adopt(group)
        self.launch()

    # For other threads

    def check_open(self) -> None:
        if self.is_forked_copy:
            raise WorkerError(f"this pool belongs to process {self._owner}: a forked child must start its own")
        if self._broken is not None:
            raise copy.copy(self._broken) from self._broken.__cause__
        if self.stopping:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, task: Task) -> None:
        if self.is_forked_copy:
            self.check_open()
        with self._lock:
            if self.stopping:
                self.check_open()
            self._waiting.append(task)
        self.nudge()

    def stats(self) -> Stats:
        if self.is_current or self.is_forked_copy:
            return self.group.stats()
        answer: Future[Stats] = Future()
        with self._lock:
            if self._over:
                return self.group.stats()
            self._questions.append(answer)
        self.nudge()
        return answer.result()

    # The thread

    def go_on(self) -> bool:
        self.listen()
        if self.aborting or not self.slots:
            return False
        if self.cancelling:
            self._cancel_waiting()
        self.hand_out()
        if self.stopping and not self.again and not any(slot.jobs for slot in self.slots):
            with self._lock:
                if not self._waiting:
                    return False
        if self._questions:
            stats = self.group.stats()
            while self._questions:
                self._questions.popleft().set_result(stats)
            self.group.wake()  # `stats` has looked at the workers, and may have found a loss
        return True

    def _break(self, message: str, cause: BaseException) -> None:
        broken = BrokenPool(message)
        broken.__cause__ = cause
        self._broken = broken
        self.stopping = True

    def _cancel_waiting(self) -> None:
        while self._waiting:
            future = self._waiting.popleft().future
            future.cancel()
            future.set_running_or_notify_cancel()
        for slot in self.slots:
            self.take_back(slot)
        while self.again:  # these count as running, so they cannot be marked as cancelled
            _fail(self.again.popleft().future, CancelledError())

    def end(self, error: BaseException | None) -> None:
        if error is not None:
            self._break(f"the pool has stopped, because its thread raised {error!r}", error)
        with self._lock:
            self.stopping = True
        running = [task for slot in self.slots for task in slot.jobs]
        try:
            if self._broken is None:
                self._cancel_waiting()
            self.group.close(_GRACE_FOR_TASKS if running else None)
        finally:
            while (task := self.new_job()) is not None:
                running.append(task)
            for task in (*running, *self.again):
                error = copy.copy(self._broken) or WorkerError(f"the pool was closed before task {task.number} ended")
                error.__cause__ = self._broken and self._broken.__cause__
                _fail(task.future, error)
            self.slots = []
            self.again.clear()
            for worker in self.group.workers:
                worker.requests.clear()
            with self._lock:
                self._over = True
                while self._questions:
                    self._questions.popleft().set_result(self.group.stats())

    # The scheduler

    def new_job(self) -> Task | None:
        while self._waiting:
            task = self._waiting.popleft()
            if task.future.set_running_or_notify_cancel():
                return task
        return None

    def payload(self, job: Task, request_id: int) -> bytes:
        function = job.function.for_worker()
        arguments = job.arguments if isinstance(job.arguments, bytes) else job.arguments.for_worker()
        return b"".join((HEADER.pack(request_id, job.number, len(function)), function, arguments))

    def finished(self, job: Task, answer: Payload) -> None:
        try:
            result = pickle.loads(answer)
        except BaseException as error:
            problem = pickle.UnpicklingError(f"the result of task {job.number} cannot be unpickled: {error!r}")
            problem.__cause__ = error
            _fail(job.future, problem)
        else:
            job.future.set_result(result)

    def raised(self, slot: TimedSlot[Task], failure: Failure) -> None:
        _fail(slot.jobs[0].future, messages.as_error(failure))
        self.finish(slot)

    def lost(self, slot: TimedSlot[Task], job: Task | None, failure: Failure) -> None:
        disconnected = slot.worker.process.disconnected  # its node was lost, so its last status may be out of date
        refusal = self.restart_or_retire(slot, failure, "the pool goes on with %d workers")
        if refusal is not None and not self.slots:
            report = f"the pool has no worker left. The last: {messages.headline(failure)}. {refusal}"
            self._break(report.strip(), messages.as_error(failure, remark=refusal))
        if job is not None:
            job.false_starts += 1
            begun = failure.place.item == job.number or disconnected
            if begun or job.false_starts >= _MAX_FALSE_STARTS:
                job.losses += 1
                job.false_starts = 0
            if job.losses > self._retries:
                tried = (
                    f"The task was tried {job.losses} times."
                    if self._retries
                    else "To run such a task again, pass retries=."
                )
                _fail(job.future, messages.as_error(failure, remark=f"{tried} {refusal or ''}".strip()))
            else:
                self.put_back(job)
