"""The thread behind a pool: it alone touches the workers, and it settles every future that it is given."""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import BrokenExecutor, CancelledError, Future, InvalidStateError
from typing import Any

from envherd._pool.dispatch import HEADER, Dispatcher, WorkerQueue
from envherd._runtime.backends.interface import CLOSE_PATIENCE
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.supervision.group import WorkerGroup, log
from envherd._runtime.supervision.stats import Stats
from envherd.errors import WorkerError

# A task that workers die before beginning is innocent, unless it keeps happening: it may be too large to receive.
_MAX_FALSE_STARTS = 3
_GRACE_FOR_TASKS = 0.5


class BrokenPool(WorkerError, BrokenExecutor):
    """The pool has no worker left."""


class Task:
    __slots__ = ("arguments", "false_starts", "function", "future", "losses", "number")

    def __init__(self, number: int, future: Future[Any], function: PickledCode, arguments: bytes | PickledCode) -> None:
        self.number, self.future, self.function, self.arguments = number, future, function, arguments
        self.losses = self.false_starts = 0


def _fail(future: Future[Any], error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_exception(error)


class Manager(Dispatcher[Task]):
    """Other threads call `add`, `stats`, `stop` and `join`. It does not refer to its pool, which can be collected."""

    def __init__(self, group: WorkerGroup, retries: int, max_tasks: int | None) -> None:
        super().__init__(group, max_tasks)
        self._retries = retries
        self._waiting: deque[Task] = deque()
        self._questions: deque[Future[Stats]] = deque()
        self._lock = threading.RLock()  # nothing is queued once the thread has taken its last look
        self._listening = self._stopping = self._cancelling = self._aborting = self._over = False
        self._in_hand: Task | None = None
        self._broken: BaseException | None = None
        self._ended = threading.Event()
        self._owner = os.getpid()
        self._thread = threading.Thread(target=self._run, name="envherd-pool", daemon=True)
        self._thread.start()
        # At exit finalizers run newest first, so this one comes before the group's.
        self._finalizer = weakref.finalize(self, self._at_exit)

    # For other threads

    def check_open(self) -> None:
        if self._owner != os.getpid():
            raise WorkerError(f"this pool belongs to process {self._owner}: a forked child must start its own")
        if self._broken is not None:
            raise copy.copy(self._broken) from self._broken.__cause__
        if self._stopping:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, task: Task) -> None:
        if self._owner != os.getpid():  # the lock may have been held at the fork
            self.check_open()
        with self._lock:
            if self._stopping:
                self.check_open()
            self._waiting.append(task)
        if self._listening:
            self._listening = False
            self.group.wake()

    def stats(self) -> Stats:
        if self._thread is threading.current_thread() or self._owner != os.getpid():
            return self.group.stats()
        answer: Future[Stats] = Future()
        with self._lock:
            if self._over:
                return self.group.stats()
            self._questions.append(answer)
        self.group.wake()
        return answer.result()

    def stop(self, cancel: bool = False, abort: bool = False) -> None:
        """Take no more tasks. `cancel` drops those that have not begun, and `abort` the rest too."""
        if self._owner == os.getpid():
            self._cancelling |= cancel or abort
            self._aborting |= abort
            self._stopping = True
            self.group.wake()

    def join(self) -> None:
        """Wait for the end that `stop` asked for. Ctrl-C hastens it."""
        if self._owner == os.getpid() and self._thread is not threading.current_thread():
            try:
                while not self._ended.wait(0.1):  # Windows does not interrupt a wait
                    pass
            except KeyboardInterrupt:
                self.stop(abort=True)
                self._ended.wait(2 * CLOSE_PATIENCE)
                raise
            self._thread.join()

    def _at_exit(self) -> None:
        """As with any executor, the program waits for its tasks; but not if it is ending in an error."""
        self.stop(abort=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
        self.join()

    # The thread

    def _run(self) -> None:
        try:
            while not self._run_to_end():
                pass
        except BaseException as error:
            self._break(f"the pool has stopped, because its thread raised {error!r}", error)
        try:
            self._end()
        finally:
            self._ended.set()

    def _run_to_end(self) -> bool:
        try:
            self.run()
        except Warning as warning:  # a filter made it an error, and there is nobody here to raise it to
            log.warning("%s: %s", type(warning).__name__, warning)
            return False
        return True

    def go_on(self) -> bool:
        self._listening = True
        if self._aborting or not self.queues:
            return False
        if self._cancelling:
            self._cancel_waiting()
        self.hand_out()
        if self._stopping and not self.again and not any(queue.jobs for queue in self.queues):
            with self._lock:
                if not self._waiting:
                    return False
        if self._questions:
            stats = self.group.stats()
            while self._questions:
                self._questions.popleft().set_result(stats)
            self.group.wake()  # for what that look at the workers has found
        return True

    def _break(self, message: str, cause: BaseException) -> None:
        broken = BrokenPool(message)
        broken.__cause__ = cause
        self._broken, self._stopping = broken, True

    def _cancel_waiting(self) -> None:
        while self._waiting:
            future = self._waiting.popleft().future
            future.cancel()
            future.set_running_or_notify_cancel()
        for queue in self.queues:
            self.take_back(queue)
        while self.again:  # these count as running, so they cannot be marked as cancelled
            _fail(self.again.popleft().future, CancelledError())

    def _end(self) -> None:
        with self._lock:
            self._stopping = True
        running = [task for queue in self.queues for _, task in queue.jobs]
        try:
            if self._broken is None:
                self._cancel_waiting()
            self.group.close(_GRACE_FOR_TASKS if running else None)
        finally:
            while (task := self.next_job()) is not None:
                running.append(task)
            for task in filter(None, (self._in_hand, *running, *self.again)):
                error = copy.copy(self._broken) or WorkerError(f"the pool was closed before task {task.number} ended")
                error.__cause__ = self._broken and self._broken.__cause__
                _fail(task.future, error)
            self.queues, self._in_hand = [], None
            self.again.clear()
            for worker in self.group.workers:
                worker.requests.clear()
            with self._lock:
                self._over = True
                while self._questions:
                    self._questions.popleft().set_result(self.group.stats())
            with contextlib.suppress(AttributeError):  # the constructor has yet to make it
                self._finalizer.detach()

    # Dispatcher

    def next_job(self) -> Task | None:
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

    def raised(self, queue: WorkerQueue[Task], job: Task, failure: Failure) -> None:
        self._in_hand = job
        _fail(job.future, messages.as_error(failure))
        self._in_hand = None

    def lost(self, queue: WorkerQueue[Task], job: Task | None, failure: Failure) -> None:
        self._in_hand = job
        disconnected = queue.worker.process.disconnected  # its node was lost, so its last status may be out of date
        refusal = self.group.restart(queue.worker, failure)
        if refusal is not None:
            self.queues.remove(queue)
            if self.queues:
                report = f"{messages.describe(failure)}\n  {refusal}"
                log.warning("envherd: the pool goes on with %d workers, after %s", len(self.queues), report)
            else:
                report = f"the pool has no worker left. The last: {messages.headline(failure)}. {refusal}"
                self._break(report.strip(), messages.as_error(failure, remark=refusal))
        if job is not None:
            job.false_starts += 1
            begun = failure.place.item == job.number or disconnected
            if begun or job.false_starts >= _MAX_FALSE_STARTS:
                job.losses, job.false_starts = job.losses + 1, 0
            if job.losses > self._retries:
                tried = (
                    f"The task was tried {job.losses} times."
                    if self._retries
                    else "To run such a task again, pass retries=."
                )
                _fail(job.future, messages.as_error(failure, remark=f"{tried} {refusal or ''}".strip()))
            else:
                self.again.appendleft(job)
        self._in_hand = None
