"""The scheduler for jobs that are one request each, as `Pool`'s and `Evaluator`'s are.

While jobs are short, each worker is sent a few ahead, so that it never waits for the caller. Those that it
has not begun can be taken back, so that none is held up behind a long one.
"""

from __future__ import annotations

import abc
import dataclasses
import struct
from collections import deque
from time import monotonic

from envherd._jobs.scheduler import Job, Scheduler, Slot
from envherd._runtime.ipc.channel import Payload, fence
from envherd._runtime.ipc.status import BUSY_NS, DONE
from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import Request
from envherd._runtime.worker.serving import Session

# A request is its id and two numbers of the job's own, then any more bytes.
HEADER = struct.Struct("<qqq")
# The answer to a request that the worker did not carry out.
DECLINED = b""

# In seconds: the longest job that others are sent behind, and how much work a worker is sent ahead.
_SHORT_JOB = 0.05
_WORK_AHEAD = 0.002
_MAX_AHEAD = 64


def is_taken_back(session: Session, request_id: int) -> bool:
    """In a worker, before it begins a request: see `SendAheadScheduler.take_back`."""
    fence()
    return request_id <= session.credit


@dataclasses.dataclass(eq=False)
class TimedSlot(Slot[Job]):
    """Its jobs and its worker's requests correspond one to one. A job counts as begun once it is sent.

    Attributes:
        heard: when it last answered, or was given work after a rest.
        busy_ns: its process's time at work, as of `heard`.
        finished: how many jobs it has carried out since then.
    """

    heard: float = 0.0
    busy_ns: int = 0
    finished: int = 0

    def forget_process(self) -> None:
        super().forget_process()
        self.busy_ns = 0
        self.finished = 0


class SendAheadScheduler(Scheduler[Job, TimedSlot[Job]]):
    """Call `run`.

    Attributes:
        again: jobs that were sent once and must be sent again. They go before new ones.
    """

    def __init__(self, group: WorkerGroup, max_jobs: int | None = None) -> None:
        slots = (TimedSlot[Job](each, busy_ns=each.process.status.words[BUSY_NS]) for each in group.workers)
        super().__init__(group, slots, max_jobs)
        self.again: deque[Job] = deque()

    @abc.abstractmethod
    def go_on(self) -> bool:
        """Call `hand_out`, and say whether there is more to wait for."""

    @abc.abstractmethod
    def new_job(self) -> Job | None:
        """A job that has never been sent, if there is one."""

    @abc.abstractmethod
    def payload(self, job: Job, request_id: int) -> bytes:
        """What to send for a job."""

    @abc.abstractmethod
    def finished(self, job: Job, answer: Payload) -> None:
        """Take a job's result."""

    def run(self) -> None:
        """It does not poll: the workers need the cores."""

        def take_turn() -> list[WorkerHandle] | None:
            self.collect()
            return self.awaited() if self.go_on() else None

        self.group.wait_until(take_turn, poll=False)

    def next_job(self, slot: TimedSlot[Job]) -> Job | None:
        return self.again.popleft() if self.again else self.new_job()

    def put_back(self, job: Job) -> None:
        self.again.appendleft(job)

    def begin(self, slot: TimedSlot[Job], job: Job) -> None:
        if not slot.worker.requests:
            slot.heard = monotonic()
        requests = self.group.requests
        request_id = requests.new_id()
        requests.submit(Request(slot.worker, request_id, self.payload(job, request_id)))

    def answered(self, slot: TimedSlot[Job], answer: Payload) -> None:
        if answer == DECLINED:
            slot.begun -= 1
            self.put_back(slot.jobs[0])
        else:
            slot.finished += 1
            self.finished(slot.jobs[0], answer)
        self.finish(slot)

    def read(self, slot: TimedSlot[Job]) -> None:
        """Also sets the slot's capacity, from how long its jobs have just taken."""
        super().read(slot)
        if slot.is_too_large:
            self.take_back(slot)
        elif slot.finished and self.group.shares_memory:  # elsewhere nothing can be taken back
            busy_ns = slot.worker.process.status.words[BUSY_NS]
            seconds = max(busy_ns - slot.busy_ns, 1) / 1e9 / slot.finished
            slot.capacity = 1 if seconds > _SHORT_JOB else min(_MAX_AHEAD, 2 + int(_WORK_AHEAD / seconds))
            slot.heard = monotonic()
            slot.busy_ns = busy_ns
            slot.finished = 0

    def hand_out(self) -> None:
        """Also takes back the jobs that wait behind a long one, or that an idle worker could begin now."""
        now = monotonic()
        for slot in self.slots:
            if slot.capacity > 1 and slot.jobs and now - slot.heard > _SHORT_JOB:
                self.take_back(slot)
        super().hand_out()
        idle = [slot for slot in self.slots if not slot.jobs and slot.worker.ready]
        if not idle:
            return
        for slot in idle:
            slot.capacity = 1  # the next jobs may be of another kind
        fullest = sorted((slot for slot in self.slots if len(slot.jobs) > 1), key=lambda slot: -len(slot.jobs))
        for slot in fullest[: len(idle)]:
            self.take_back(slot)
        if self.again:
            super().hand_out()

    def take_back(self, slot: TimedSlot[Job]) -> None:
        """Put back the jobs that a worker has certainly not begun.

        We withdraw every request, then read which one the worker last finished. It records that one, then
        reads what is withdrawn. So it can have begun only the next: that one stays, and may be declined.
        """
        slot.capacity = 1
        if len(slot.jobs) <= 1:
            return
        process = slot.worker.process
        # A new id is above all that were sent. That of the last job here can be below some taken back before.
        process.send_credit(self.group.requests.new_id())
        done = process.status.words[DONE]
        not_begun = [request for request in slot.worker.requests.values() if request.id > done][1:]
        self.group.requests.cancel(not_begun)
        slot.begun -= len(not_begun)
        for _ in not_begun:
            self.put_back(slot.jobs.pop())
