"""Hands jobs to workers as they come free. The pool and the evaluator both build on this.

While jobs are short, each worker is sent a few ahead, so that it never waits for the caller. Those that it
has not begun can be taken back, so that none is held up behind a long one.
"""

from __future__ import annotations

import abc
import struct
import threading
from collections import deque
from time import monotonic
from typing import Generic, TypeVar

from envherd._runtime.channel import REPLY, Payload, fence
from envherd._runtime.group import Group
from envherd._runtime.reports import Failure
from envherd._runtime.serving import Session
from envherd._runtime.status import BUSY_NS, DONE
from envherd._runtime.worker import Worker

Job = TypeVar("Job")

# A request is its tag and two numbers of the job's own, then any more bytes.
HEADER = struct.Struct("<qqq")
# The answer to a request that the worker did not carry out.
DECLINED = b""

_SHORT_JOB, _WORK_AHEAD, _MOST_AHEAD = 0.05, 0.002, 64
_fence_lock = threading.Lock()


def is_taken_back(session: Session, tag: int) -> bool:
    """In a worker, before it begins a request: see `Dispatcher.take_back`."""
    fence(_fence_lock)
    return tag <= session.granted


class Lane(Generic[Job]):
    """One worker's share.

    Attributes:
        jobs: those sent and not yet answered, in order, with their tags.
        depth: how many it should hold.
        heard: when it last answered, or was given work after a rest.
        busy_ns: its time at work, as of `heard`.
    """

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.jobs: deque[tuple[int, Job]] = deque()
        self.depth = 1
        self.heard = 0.0
        self.busy_ns = worker.process.status.words[BUSY_NS]


class Dispatcher(abc.ABC, Generic[Job]):
    """Call `collect`, `hand_out` and `wait` in a loop.

    Attributes:
        lanes: one for each worker that is still in service.
        again: jobs that were sent once and must be sent again. They go before new ones.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.lanes: list[Lane[Job]] = [Lane(worker) for worker in group.workers]
        self.again: deque[Job] = deque()

    @abc.abstractmethod
    def next_job(self) -> Job | None:
        """A new job, if there is one."""

    @abc.abstractmethod
    def request(self, job: Job, tag: int) -> bytes:
        """What to send for a job."""

    @abc.abstractmethod
    def finished(self, job: Job, answer: Payload) -> None:
        """Take a job's result."""

    @abc.abstractmethod
    def raised(self, lane: Lane[Job], job: Job, failure: Failure) -> None:
        """Take a job's exception. The worker lives."""

    @abc.abstractmethod
    def lost(self, lane: Lane[Job], job: Job | None, failure: Failure) -> None:
        """Deal with the loss of a worker, and with `job`, the only one that it may have begun."""

    def collect(self) -> None:
        """Pass on every answer and loss that has come."""
        for lane in list(self.lanes):
            worker = lane.worker
            if worker.inbox and lane.jobs:
                self._read(lane)
            if worker.failure is not None:
                first = lane.jobs.popleft()[1] if lane.jobs else None
                self.clear(lane)
                self.lost(lane, first, worker.failure)

    def _read(self, lane: Lane[Job]) -> None:
        worker, jobs = lane.worker, lane.jobs
        inbox, requests = worker.inbox, worker.requests
        count = 0
        while jobs and jobs[0][0] in inbox:
            tag, job = jobs.popleft()
            kind, answer = inbox.pop(tag)
            del requests[tag]
            if kind != REPLY:
                self.raised(lane, job, worker.exception(answer))
            elif answer:
                self.finished(job, answer)
                count += 1
            else:
                self.again.appendleft(job)
        if count and self.group.shares_memory:  # elsewhere nothing can be taken back, so nothing is sent ahead
            busy_ns = worker.process.status.words[BUSY_NS]
            seconds = max(busy_ns - lane.busy_ns, 1) / 1e9 / count
            lane.depth = 1 if seconds > _SHORT_JOB else min(_MOST_AHEAD, 2 + int(_WORK_AHEAD / seconds))
            lane.busy_ns, lane.heard = busy_ns, monotonic()

    def clear(self, lane: Lane[Job]) -> None:
        """Move all that a lane holds to `again`, before its worker is restarted."""
        self.again.extendleft(job for _, job in reversed(lane.jobs))
        lane.jobs.clear()
        lane.worker.abandon()
        lane.depth, lane.busy_ns = 1, 0

    def hand_out(self) -> None:
        """Send jobs until every lane is full or none is left."""
        now = monotonic()
        for lane in self.lanes:
            if lane.depth > 1 and lane.jobs and now - lane.heard > _SHORT_JOB:
                self.take_back(lane)
        if self._fill(now):
            return
        idle = [lane for lane in self.lanes if not lane.jobs and lane.worker.ready]
        for lane in idle:
            lane.depth = 1  # the next jobs may be of another kind
        fullest = sorted((lane for lane in self.lanes if len(lane.jobs) > 1), key=lambda lane: -len(lane.jobs))
        for lane in fullest[: len(idle)]:
            self.take_back(lane)
        if self.again:
            self._fill(now)

    def _fill(self, now: float) -> bool:
        """Deal jobs round the lanes that have room, the emptiest first. False if the jobs ran out."""
        again, next_job, request, send, new_tag = (
            self.again,
            self.next_job,
            self.request,
            self.group.send,
            self.group.new_tag,
        )
        lanes = [lane for lane in self.lanes if len(lane.jobs) < lane.depth and lane.worker.ready]
        lanes.sort(key=lambda lane: len(lane.jobs))
        turns = deque(lanes)
        while turns:
            job = again.popleft() if again else next_job()
            if job is None:
                return False
            lane, tag = turns.popleft(), new_tag()
            jobs = lane.jobs
            if not jobs:
                lane.heard = now
            jobs.append((tag, job))
            send(lane.worker, tag, request(job, tag))
            if len(jobs) < lane.depth:
                turns.append(lane)
        return True

    def take_back(self, lane: Lane[Job]) -> None:
        """Move the jobs that a worker has certainly not begun to `again`.

        We withdraw every request, then read which one the worker last finished. It records that one, then
        reads what is withdrawn. So it can have begun only the next: that one stays, and may be declined.
        """
        lane.depth = 1
        jobs, worker = lane.jobs, lane.worker
        if len(jobs) > 1:
            worker.process.grant(jobs[-1][0])
            done = worker.process.status.words[DONE]
            while len(jobs) > 1 and jobs[-2][0] > done:
                tag, job = jobs.pop()
                del worker.requests[tag]
                self.again.appendleft(job)

    def wait(self) -> None:
        """Block until there may be something to collect. No polling: the workers need the cores."""
        awaited = [lane.worker for lane in self.lanes if lane.jobs or not lane.worker.ready]
        self.group.wait(awaited, polled=True)
