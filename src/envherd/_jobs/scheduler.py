"""Hands jobs to workers as they come free, takes them back from workers that are lost, and replaces workers.

A job holds its slot until the front end calls `finish`, and may make any number of requests meanwhile. It is a task
for `Pool`, a run of episodes for `Evaluator`, an episode for `evaluate_policy`, and a lease for `AsyncEnvs`.

A job is in one place at a time: in the front end's queue, or in one slot. A job that a lost worker had not begun goes
back to the queue at no cost. What becomes of the one that it had begun is the front end's choice, in `lost`.
"""

from __future__ import annotations

import abc
import dataclasses
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import ERROR, Payload
from envherd._runtime.supervision.group import WorkerGroup, log
from envherd._runtime.supervision.handle import WorkerHandle

Job = TypeVar("Job")


@dataclasses.dataclass(eq=False)
class Slot(Generic[Job]):
    """One worker, and the jobs that it holds. A front end may add fields in a subclass.

    Attributes:
        jobs: those that have not ended, in order.
        capacity: how many it may hold at once.
        begun: how many jobs its present process has begun. While that is 0, the process is fresh.
        is_too_large: it has passed `max_worker_memory`, and is replaced once it holds no job.
    """

    worker: WorkerHandle
    jobs: deque[Job] = dataclasses.field(default_factory=deque)
    capacity: int = 1
    begun: int = 0
    is_too_large: bool = False

    @property
    def is_reserved(self) -> bool:
        """Whether it holds a job that waits for a fresh process to start."""
        return bool(self.jobs) and not self.begun

    def forget_process(self) -> None:
        self.capacity = 1
        self.begun = 0
        self.is_too_large = False


S = TypeVar("S", bound=Slot[Any])


class Scheduler(abc.ABC, Generic[Job, S]):
    """A subclass supplies the jobs and takes what comes of them. In each turn it calls `collect`, then `hand_out`.

    Attributes:
        slots: those that are still in service. Of two that are equally free, the earlier gets a job first.
    """

    def __init__(self, group: WorkerGroup, slots: Iterable[S], max_jobs: int | None = None) -> None:
        """A process is replaced after `max_jobs`."""
        self.group = group
        self.slots = list(slots)
        self._max_jobs = max_jobs or sys.maxsize
        self._seen_revision: int | None = None

    # What a front end supplies

    @abc.abstractmethod
    def next_job(self, slot: S) -> Job | None:
        """Take a job for this slot out of the queue, if there is one."""

    @abc.abstractmethod
    def put_back(self, job: Job) -> None:
        """Return a job to the front of the queue."""

    def needs_fresh_process(self, slot: S, job: Job) -> bool:
        """Whether the job must not follow those that the slot's process has had."""
        return False

    @abc.abstractmethod
    def begin(self, slot: S, job: Job) -> None:
        """Start a job. The slot's worker is ready."""

    @abc.abstractmethod
    def answered(self, slot: S, answer: Payload) -> None:
        """Take the answer to the slot's oldest request."""

    def raised(self, slot: S, failure: Failure) -> None:
        """Take the exception of the slot's oldest request. By default the process counts as lost."""
        self._lose(slot, failure)

    @abc.abstractmethod
    def lost(self, slot: S, job: Job | None, failure: Failure) -> None:
        """Fail or `put_back` the job that a lost process was at, and restart the worker.

        A worker that is left as it is gets no jobs, and comes here again at each look that the group takes.
        """

    # Jobs

    def hand_out(self) -> None:
        """Deal jobs round the slots that have room, the emptiest first, until those are full or no job is left."""
        turns = deque(sorted(filter(self.has_room, self.slots), key=lambda slot: len(slot.jobs)))
        while turns:
            slot = turns.popleft()
            job = self.next_job(slot)
            if job is None:
                continue
            renew = self.needs_fresh_process(slot, job) and slot.begun > 0
            if renew and (unused := next((each for each in turns if not each.begun), None)):
                # A process that is fresh already saves a start, so its slot goes first.
                self.put_back(job)
                turns.remove(unused)
                turns.extendleft((slot, unused))
                continue
            self.give(slot, job, renew)
            if self.has_room(slot):
                turns.append(slot)

    def has_room(self, slot: S) -> bool:
        worker = slot.worker
        return (
            len(slot.jobs) < slot.capacity
            and len(worker.requests) < slot.capacity  # a request outlasts a job that was withdrawn
            and slot.begun < self._max_jobs
            and not slot.is_too_large
            and worker.ready
            and worker.failure is None
        )

    def give(self, slot: S, job: Job, renew: bool) -> None:
        """With `renew`, the job reserves the slot until a new process is ready. Later jobs go to others meanwhile."""
        slot.jobs.append(job)
        if renew:
            self.drop_process(slot)
            self.group.renew(slot.worker)
        else:
            slot.begun += 1
            self.begin(slot, job)

    def finish(self, slot: S) -> None:
        """End the slot's first job. Only now is its memory measured, so even a process that starts large does a job."""
        slot.jobs.popleft()
        worker = slot.worker
        limit = self.group.memory_limit
        if limit is not None and limit.is_passed(worker):
            slot.is_too_large = True
        if slot.jobs or worker.failure is not None:
            return
        if slot.is_too_large:
            self.drop_process(slot)
            self.group.replace_large(worker)
        elif slot.begun >= self._max_jobs:
            self.drop_process(slot)
            self.group.renew(worker)

    # Workers

    def collect(self) -> None:
        """Pass on every answer, start and loss that has come. An answer goes first, for it was sent before the loss."""
        for slot in [slot for slot in self.slots if slot.worker.inbox]:
            self.read(slot)
        if self._seen_revision == self.group.revision:
            return
        self._seen_revision = self.group.revision
        for slot in list(self.slots):
            if slot.worker.failure is not None:
                self._lose(slot, slot.worker.failure)
            elif slot.is_reserved and slot.worker.ready:
                slot.begun += 1
                self.begin(slot, slot.jobs[0])

    def read(self, slot: S) -> None:
        """Pass on the answers in one worker's inbox."""
        for kind, body in self.group.requests.take_in_order(slot.worker):
            if kind == ERROR:
                self.raised(slot, slot.worker.exception(body))
            else:
                self.answered(slot, body)

    def awaited(self) -> list[WorkerHandle]:
        """For `WorkerGroup.wait_until`: the workers that owe an answer, or are starting."""
        return [slot.worker for slot in self.slots if slot.worker.requests or not slot.worker.ready]

    def wait(self, deadline: float | None) -> None:
        """For a front end that has work of its own between turns: wait until `collect` may have something to do."""

        def awaited() -> list[WorkerHandle] | None:
            workers = self.awaited()
            has_answer = any(request_id in worker.inbox for worker in workers for request_id in worker.requests)
            return None if has_answer or self._seen_revision != self.group.revision else workers

        self.group.wait_until(awaited, deadline)

    def drop_process(self, slot: S) -> None:
        """Before a worker gets a new process, which must not be sent the requests of the old one."""
        self.group.requests.cancel(slot.worker.requests.values())
        slot.forget_process()

    def _lose(self, slot: S, failure: Failure) -> None:
        # A worker carries out its requests in order, so it can have been at the first job only.
        while len(slot.jobs) > 1 or slot.is_reserved:
            self.put_back(slot.jobs.pop())
        self.drop_process(slot)
        self.lost(slot, slot.jobs[0] if slot.jobs else None, failure)
        slot.jobs.clear()  # only now, so that the job can still be found if `lost` raises

    def restart_or_retire(self, slot: S, failure: Failure, going_on: str) -> str | None:
        """Restart a lost worker. If that is refused, take its slot out of service, and return the remark for its error.

        `going_on` is for the log, with `%d` for the number of slots that are left.
        """
        refusal = self.group.restart(slot.worker, failure)
        if refusal is not None:
            self.slots.remove(slot)
            if self.slots:
                report = f"{messages.describe(failure)}\n  {refusal}"
                log.warning(f"envherd: {going_on}, after %s", len(self.slots), report)
        return refusal
