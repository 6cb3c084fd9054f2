"""Who holds which env, and what each env is doing. The scheduler's jobs are leases here.

An env has at most one call at a time, which stays with it until the answer comes or its process is gone, whatever
became of the task. A lease keeps its slot until it has been released and that call is over. So an answer can only
reach the future of its own call, and a busy env is never handed out.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import OrderedDict, deque
from time import monotonic

from envherd._async.calls import CallCodec
from envherd._async.loops import is_ordinary, settle
from envherd._async.orders import EnvCall, Lease, MakeError
from envherd._jobs.scheduler import Scheduler, Slot
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.requests import Request
from envherd._runtime.worker import output
from envherd.errors import RemoteError, WorkerError

# With no `timeout`, the seconds that an env gets to finish a call which nobody wants, once it has been given back.
PATIENCE = 5.0


@dataclasses.dataclass(eq=False)
class LeaseSlot(Slot[Lease]):
    """One env.

    Attributes:
        call: what it is doing.
        next_call: the holder's call, while the env is still at one that the holder gave up.
    """

    call: EnvCall | None = None
    next_call: EnvCall | None = None


def _no_env_left(failure: Failure, refusal: str) -> WorkerError:
    error = WorkerError(f"no env is left. The last: {messages.headline(failure)}. {refusal}".strip())
    error.__cause__ = messages.as_error(failure, remark=refusal)
    return error


def _error_for_a_task(failure: Failure) -> BaseException:
    """An env's exception, or a `RemoteError` in place of one that asyncio would act on."""
    error = messages.as_error(failure)
    if is_ordinary(error):
        return error
    plain = RemoteError(messages.headline(failure))
    plain.__cause__ = error.__cause__
    return plain


def _given_back() -> BaseException:
    return RuntimeError("the env was given back before this call could begin. Await it inside the `async with` block.")


class Leases(Scheduler[Lease, LeaseSlot]):
    """Takes orders, and follows the workers.

    Attributes:
        held: the slot of each lease that has one and has not been released.
        codec: pickles the calls, and unpickles their answers.
        exhausted: set once no env can be had any more.
    """

    def __init__(self, group: WorkerGroup, codec: CallCodec) -> None:
        super().__init__(group, map(LeaseSlot, group.workers))
        self.held: dict[Lease, LeaseSlot] = {}
        self.exhausted: MakeError | None = None
        self.codec = codec
        self._waiting: OrderedDict[Lease, None] = OrderedDict()  # a queue from whose middle one can leave
        # Those that were released in mid-call, with when that call was last seen to be wanted.
        self._released: dict[LeaseSlot, float] = {}
        self._last_handed_out = monotonic()

    # Orders

    def acquire(self, lease: Lease) -> None:
        if not self._waiting:
            self._last_handed_out = monotonic()
        self._waiting[lease] = None

    def release(self, lease: Lease) -> None:
        self._waiting.pop(lease, None)
        slot = self.held.pop(lease, None)
        if slot is None:
            return
        # The env that has been free for longest is handed out first.
        self.slots.remove(slot)
        self.slots.append(slot)
        if slot.next_call is not None:
            settle(slot.next_call.future, error=_given_back())
            slot.next_call = None
        if slot.is_reserved:  # the task never got its env, which stays fresh
            slot.jobs.clear()
        elif slot.call is None:
            self.finish(slot)
        else:
            self._released[slot] = monotonic()

    def call(self, call: EnvCall) -> None:
        if call.future.cancelled():
            return
        slot = self.held.get(call.lease)
        if slot is None:
            settle(call.future, error=(call.lease.loss or _given_back)())
        elif self.codec.encode(call):
            if slot.call is None:
                self.send(slot, call)
            else:
                slot.next_call = call  # a handle has one call at a time, so any that this displaces was given up

    def send(self, slot: LeaseSlot, call: EnvCall) -> None:
        assert call.request is not None
        slot.call = call
        self.group.requests.submit(Request(slot.worker, self.group.requests.new_id(), call.request))

    def unanswered(self) -> list[Lease | EnvCall]:
        """At the end: all who still wait."""
        reserving = (slot.jobs[0] for slot in self.slots if slot.is_reserved)
        calls = (call for slot in self.slots for call in (slot.call, slot.next_call) if call is not None)
        return [*reserving, *self._waiting, *calls]

    # The scheduler

    def next_job(self, slot: LeaseSlot) -> Lease | None:
        return self._waiting.popitem(last=False)[0] if self._waiting else None

    def put_back(self, job: Lease) -> None:
        self.held.pop(job, None)
        self._waiting[job] = None
        self._waiting.move_to_end(job, last=False)

    def needs_fresh_process(self, slot: LeaseSlot, job: Lease) -> bool:
        return job.fresh

    def give(self, slot: LeaseSlot, job: Lease, renew: bool) -> None:
        self.held[job] = slot
        super().give(slot, job, renew)

    def begin(self, slot: LeaseSlot, job: Lease) -> None:
        self._last_handed_out = monotonic()
        settle(job.future, slot.worker.index)

    def answered(self, slot: LeaseSlot, answer: Payload) -> None:
        assert slot.call is not None
        inbox = slot.worker.inbox
        # There was one request, so all else in the inbox is the beginning of its answer.
        pieces = deque(piece for _, piece in inbox.values())
        pieces.append(answer)
        inbox.clear()
        self.codec.succeed(slot.call, pieces)
        self._end_call(slot)

    def raised(self, slot: LeaseSlot, failure: Failure) -> None:
        if failure.lost_a_process:
            super().raised(slot, failure)
            return
        assert slot.call is not None
        settle(slot.call.future, error=_error_for_a_task(failure))
        self._end_call(slot)

    def _end_call(self, slot: LeaseSlot) -> None:
        next_call = slot.next_call
        slot.call = slot.next_call = None
        if self._released.pop(slot, None) is not None:
            self.finish(slot)
        elif next_call is not None and not next_call.future.cancelled():
            self.send(slot, next_call)

    def lost(self, slot: LeaseSlot, job: Lease | None, failure: Failure) -> None:
        """The holder keeps only the error. The next process is for whoever is first in the queue."""
        refusal = self.restart_or_retire(slot, failure, "AsyncEnvs goes on with %d envs")
        remark = "Its episode is lost. For a new env, call acquire() again." if refusal is None else refusal
        loss = functools.partial(messages.as_error, failure, remark=remark)
        if job is not None and self.held.pop(job, None) is not None:
            job.loss = loss
        for call in filter(None, (slot.call, slot.next_call)):
            settle(call.future, error=loss())
        slot.call = slot.next_call = None
        self._released.pop(slot, None)
        if refusal is not None and not self.slots:
            self.exhausted = functools.partial(_no_env_left, failure, refusal)

    def hand_out(self) -> None:
        if self.group.options.timeout is None:
            for slot in list(self._released):
                self._replace_if_stuck(slot)
        if self._waiting:
            super().hand_out()
        if self._waiting:
            self._warn_of_deadlock()

    def _replace_if_stuck(self, slot: LeaseSlot) -> None:
        """A `timeout` says how long a call may take. Without one, each hang would cost an env for good."""
        call = slot.call
        assert call is not None
        if not call.future.cancelled():
            self._released[slot] = monotonic()
        elif monotonic() - self._released[slot] > PATIENCE:
            del self._released[slot]
            slot.call = None
            self.drop_process(slot)
            slot.jobs.clear()
            self.group.replace(
                slot.worker,
                f"its env is still inside {call.name}, {PATIENCE:g} seconds after a task gave up that call and the "
                "env. To allow a call longer, pass timeout=.",
            )

    def _warn_of_deadlock(self) -> None:
        """Only a warning, since a task may yet be cancelled, or have another give its env back."""
        warn_after = self.group.options.warn_after or math.inf
        if monotonic() - self._last_handed_out < warn_after:
            return
        self._last_handed_out = monotonic()
        waiting = {lease.task for lease in self._waiting}
        if len(self.held) == len(self.slots) and all(lease.task in waiting for lease in self.held):
            self._last_handed_out = math.inf
            output.warn(
                f"envherd: each of the {len(self.slots)} envs is held by a task that waits in acquire() for another, "
                "so none can come free. Raise num_envs, or let fewer such tasks run at once. Still waiting."
            )
