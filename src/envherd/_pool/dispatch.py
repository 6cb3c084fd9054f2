"""Hands jobs to workers as they come free. The pool and the evaluator both build on this.

While jobs are short, each worker is sent a few ahead, so that it never waits for the caller. Those that it
has not begun can be taken back, so that none is held up behind a long one.
"""

from __future__ import annotations

import abc
import struct
import sys
from collections import deque
from time import monotonic
from typing import Generic, TypeVar

from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import Payload, fence
from envherd._runtime.ipc.status import BUSY_NS, DONE
from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import Request
from envherd._runtime.worker.serving import Session

Job = TypeVar("Job")

# A request is its id and two numbers of the job's own, then any more bytes.
HEADER = struct.Struct("<qqq")
# The answer to a request that the worker did not carry out.
DECLINED = b""

_SHORT_JOB = 0.05
_WORK_AHEAD = 0.002
_MAX_AHEAD = 64


def is_taken_back(session: Session, request_id: int) -> bool:
    """In a worker, before it begins a request: see `Dispatcher.take_back`."""
    fence()
    return request_id <= session.credit


class Sent(Generic[Job]):
    """A job, and the request that carries it."""

    __slots__ = ("job", "request")

    def __init__(self, request: Request, job: Job) -> None:
        self.request = request
        self.job = job


class WorkerQueue(Generic[Job]):
    """One worker's share.

    Attributes:
        jobs: those sent and not yet answered, in order.
        depth: how many it should hold.
        done: how many its present process has carried out.
        heard: when it last answered, or was given work after a rest.
        busy_ns: its time at work, as of `heard`.
    """

    def __init__(self, worker: WorkerHandle) -> None:
        self.worker = worker
        self.jobs: deque[Sent[Job]] = deque()
        self.depth = 1
        self.done = 0
        self.heard = 0.0
        self.busy_ns = worker.process.status.words[BUSY_NS]


class Dispatcher(abc.ABC, Generic[Job]):
    """A subclass supplies the jobs and takes what comes of them. Call `run`.

    Attributes:
        queues: one for each worker that is still in service.
        again: jobs that were sent once and must be sent again. They go before new ones.
    """

    def __init__(self, group: WorkerGroup, max_jobs: int | None = None) -> None:
        """After `max_jobs` a worker is replaced."""
        self.group = group
        self._max_jobs = max_jobs or sys.maxsize
        self.queues: list[WorkerQueue[Job]] = [WorkerQueue(worker) for worker in group.workers]
        self.again: deque[Job] = deque()
        self._too_large: set[WorkerHandle] = set()

    @abc.abstractmethod
    def go_on(self) -> bool:
        """Call `hand_out`, and say whether there is more to wait for."""

    @abc.abstractmethod
    def next_job(self) -> Job | None:
        """A new job, if there is one."""

    @abc.abstractmethod
    def payload(self, job: Job, request_id: int) -> bytes:
        """What to send for a job."""

    @abc.abstractmethod
    def finished(self, job: Job, answer: Payload) -> None:
        """Take a job's result."""

    @abc.abstractmethod
    def raised(self, queue: WorkerQueue[Job], job: Job, failure: Failure) -> None:
        """Take a job's exception. The worker lives."""

    @abc.abstractmethod
    def lost(self, queue: WorkerQueue[Job], job: Job | None, failure: Failure) -> None:
        """Deal with the loss of a worker, and with `job`, the only one that it may have begun."""

    def collect(self) -> None:
        """Pass on every answer and loss that has come."""
        for queue in list(self.queues):
            worker = queue.worker
            if worker.inbox and queue.jobs:
                self._read(queue)
                if self.group.memory_limit is not None and self.group.memory_limit.is_passed(worker):
                    self.take_back(queue)
                    queue.done = self._max_jobs
                    self._too_large.add(worker)
            if worker.failure is not None:
                first = queue.jobs.popleft().job if queue.jobs else None
                self.clear(queue)
                self._too_large.discard(worker)
                self.lost(queue, first, worker.failure)
            elif queue.done >= self._max_jobs and not queue.jobs:
                self.clear(queue)
                if worker in self._too_large:
                    self.group.replace_large(worker)
                else:
                    self.group.renew(worker)
                self._too_large.discard(worker)

    def _read(self, queue: WorkerQueue[Job]) -> None:
        worker = queue.worker
        jobs = queue.jobs
        inbox = queue.worker.inbox
        count = 0
        while jobs and jobs[0].request.id in inbox:
            sent = jobs.popleft()
            request = sent.request
            job = sent.job
            _, body = inbox[request.id]
            if body != DECLINED:
                queue.done += 1
            if not self.group.requests.take_answer(request):
                self.group.requests.cancel([request])
                del inbox[request.id]
                self.raised(queue, job, worker.exception(body))
            elif request.answer:
                self.finished(job, request.answer)
                count += 1
            else:
                self.again.appendleft(job)
        if count and self.group.shares_memory:  # elsewhere nothing can be taken back, so nothing is sent ahead
            busy_ns = worker.process.status.words[BUSY_NS]
            seconds = max(busy_ns - queue.busy_ns, 1) / 1e9 / count
            queue.depth = 1 if seconds > _SHORT_JOB else min(_MAX_AHEAD, 2 + int(_WORK_AHEAD / seconds))
            queue.heard = monotonic()
            queue.busy_ns = busy_ns

    def clear(self, queue: WorkerQueue[Job]) -> None:
        """Move all that a queue holds to `again`, before its worker is restarted."""
        self.again.extendleft(sent.job for sent in reversed(queue.jobs))
        queue.jobs.clear()
        self.group.requests.cancel(queue.worker.requests.values())
        queue.depth = 1
        queue.busy_ns = 0
        queue.done = 0

    def hand_out(self) -> None:
        """Send jobs until every queue is full or none is left."""
        now = monotonic()
        for queue in self.queues:
            if queue.depth > 1 and queue.jobs and now - queue.heard > _SHORT_JOB:
                self.take_back(queue)
        if self._fill(now):
            return
        idle = [queue for queue in self.queues if not queue.jobs and queue.worker.ready]
        for queue in idle:
            queue.depth = 1  # the next jobs may be of another kind
        fullest = sorted((queue for queue in self.queues if len(queue.jobs) > 1), key=lambda queue: -len(queue.jobs))
        for queue in fullest[: len(idle)]:
            self.take_back(queue)
        if self.again:
            self._fill(now)

    def _fill(self, now: float) -> bool:
        """Deal jobs round the queues that have room, the emptiest first. False if the jobs ran out."""
        again = self.again
        next_job = self.next_job
        requests = self.group.requests
        for queue in self.queues:
            queue.depth = min(queue.depth, self._max_jobs - queue.done)
        queues = [queue for queue in self.queues if len(queue.jobs) < queue.depth and queue.worker.ready]
        queues.sort(key=lambda queue: len(queue.jobs))
        turns = deque(queues)
        while turns:
            job = again.popleft() if again else next_job()
            if job is None:
                return False
            queue = turns.popleft()
            request_id = requests.new_id()
            jobs = queue.jobs
            if not jobs:
                queue.heard = now
            request = Request(queue.worker, request_id, self.payload(job, request_id))
            jobs.append(Sent(request, job))
            requests.submit(request)
            if len(jobs) < queue.depth:
                turns.append(queue)
        return True

    def take_back(self, queue: WorkerQueue[Job]) -> None:
        """Move the jobs that a worker has certainly not begun to `again`.

        We withdraw every request, then read which one the worker last finished. It records that one, then
        reads what is withdrawn. So it can have begun only the next: that one stays, and may be declined.
        """
        queue.depth = 1
        jobs = queue.jobs
        worker = queue.worker
        if len(jobs) > 1:
            # A new id is above all that were sent. That of the last job here can be below some taken back before.
            worker.process.send_credit(self.group.requests.new_id())
            done = worker.process.status.words[DONE]
            while len(jobs) > 1 and jobs[-2].request.id > done:
                sent = jobs.pop()
                self.group.requests.cancel([sent.request])
                self.again.appendleft(sent.job)

    def run(self) -> None:
        """It does not poll: the workers need the cores."""

        def awaited() -> list[WorkerHandle] | None:
            self.collect()
            if not self.go_on():
                return None
            return [queue.worker for queue in self.queues if queue.jobs or not queue.worker.ready]

        self.group.wait_until(awaited, poll=False)
