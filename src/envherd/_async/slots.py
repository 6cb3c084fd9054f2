"""Who holds which env, and what each env is doing. Only the supervising thread comes here.

An env is free when it is built, nobody holds it, and it has no call. It has at most one call at a time, which stays
with it until the answer comes or its process is gone, whatever became of the task. So an answer can only reach the
future of its own call, and a busy env is never handed out.

A task that wants a fresh env may get a slot whose env has been used. The slot is then kept for that task while its
process is replaced, so the tasks behind it are served meanwhile, and none can take the new env from it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import OrderedDict, deque
from time import monotonic

from envherd._async.calls import CallCodec
from envherd._async.loops import settle
from envherd._async.orders import Call, Lease, MakeError
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import ERROR
from envherd._runtime.supervision.group import WorkerGroup, log
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import Request
from envherd._runtime.worker import output
from envherd.errors import WorkerError

# With no `timeout`, the seconds that an env gets to finish a call which nobody wants, once it has been given back.
PATIENCE = 5.0


@dataclasses.dataclass(eq=False, slots=True)
class _Slot:
    """One worker.

    Attributes:
        call, request: what its env is doing.
        next_call: the holder's call, while the env is still at one that the holder gave up.
        used: a task has held its present env.
        unwanted_since: when it was first seen at a call that was given up, with nobody holding it.
    """

    worker: WorkerHandle
    lease: Lease | None = None
    call: Call | None = None
    request: Request | None = None
    next_call: Call | None = None
    used: bool = False
    unwanted_since: float | None = None


def _no_env_left(failure: Failure, refusal: str) -> WorkerError:
    error = WorkerError(f"no env is left. The last: {messages.headline(failure)}. {refusal}".strip())
    error.__cause__ = messages.as_error(failure, remark=refusal)
    return error


def _given_back() -> BaseException:
    return RuntimeError("the env was given back before this call could begin. Await it inside the `async with` block.")


class Slots:
    """Takes orders, and follows the workers.

    Attributes:
        exhausted: set once no env can be had any more.
    """

    def __init__(self, group: WorkerGroup, codec: CallCodec) -> None:
        self.exhausted: MakeError | None = None
        self._group = group
        self._codec = codec
        self._slots = [_Slot(worker) for worker in group.workers]  # those still in service
        self._held: dict[Lease, _Slot] = {}
        # Those with a call, so that a turn takes no time for the idle ones.
        self._busy: dict[_Slot, None] = {}
        self._seen_revision: int | None = None
        # Neither held nor free: being built, or given back and not yet looked at or not yet idle.
        self._returning = dict.fromkeys(self._slots)
        # Kept for a task that has not been told yet, because the fresh env is still being built.
        self._promised: dict[_Slot, Lease] = {}
        # Queues from whose middle one can leave.
        self._free: OrderedDict[_Slot, None] = OrderedDict()
        self._waiting: OrderedDict[Lease, None] = OrderedDict()
        self._last_handed_out = monotonic()

    # Orders

    def acquire(self, lease: Lease) -> None:
        if not self._waiting:
            self._last_handed_out = monotonic()
        self._waiting[lease] = None

    def release(self, lease: Lease) -> None:
        self._waiting.pop(lease, None)
        slot = self._held.pop(lease, None)
        if slot is None:
            return
        slot.lease = None
        self._promised.pop(slot, None)
        self._returning[slot] = None
        if slot.next_call is not None:
            settle(slot.next_call.future, error=_given_back())
            slot.next_call = None

    def call(self, call: Call) -> None:
        if call.future.cancelled():
            return
        slot = self._held.get(call.lease)
        if slot is None:
            settle(call.future, error=(call.lease.loss or _given_back)())
        elif self._codec.encode(call):
            slot.next_call = call  # a handle has one call at a time, so any that this displaces was given up
            if slot.call is None:
                self._send_next(slot)

    def _send_next(self, slot: _Slot) -> None:
        call = slot.next_call
        slot.next_call = None
        if call is not None and not call.future.cancelled():
            assert call.request is not None
            slot.call = call
            self._busy[slot] = None
            slot.request = Request(slot.worker, self._group.requests.new_id(), call.request)
            self._group.requests.submit(slot.request)

    # Workers

    def collect(self) -> None:
        """Pass on every answer and loss that has come. An answer goes first, for it was sent before the loss."""
        for slot in [slot for slot in self._busy if slot.worker.inbox]:
            if slot.request is not None and slot.request.id in slot.worker.inbox:
                self._take_answer(slot, slot.request)
        if self._seen_revision != self._group.revision:
            self._seen_revision = self._group.revision
            for slot in list(self._slots):
                if slot.worker.failure is not None:
                    self._lose(slot, slot.worker.failure)

    def _take_call(self, slot: _Slot) -> Call | None:
        """Make a slot idle. Its request will not be sent again to a new process."""
        call = slot.call
        if slot.request is not None:
            self._group.requests.cancel([slot.request])
        slot.call = slot.request = slot.unwanted_since = None
        self._busy.pop(slot, None)
        return call

    def _take_answer(self, slot: _Slot, request: Request) -> None:
        inbox = slot.worker.inbox
        kind, last_piece = inbox.pop(request.id)
        # There was one request, so all else in the inbox is the beginning of its answer.
        answer = deque(piece for _, piece in inbox.values())
        answer.append(last_piece)
        inbox.clear()
        call = self._take_call(slot)
        assert call is not None
        if kind == ERROR:
            self._codec.fail(call, slot.worker.exception(last_piece))
        else:
            self._codec.succeed(call, answer)
        self._send_next(slot)

    def _lose(self, slot: _Slot, failure: Failure) -> None:
        """The holder keeps only the error. The next process is for whoever is first in the queue."""
        calls = self._take_call(slot), slot.next_call
        slot.next_call = None
        slot.used = False
        self._free.pop(slot, None)
        refusal = self._group.restart(slot.worker, failure)
        remark = "Its episode is lost. For a new env, call acquire() again." if refusal is None else refusal
        loss = functools.partial(messages.as_error, failure, remark=remark)
        if slot.lease is not None:
            if self._promised.pop(slot, None) is None:
                slot.lease.loss = loss
            else:  # its task has lost nothing, and is first in the queue again
                self._waiting[slot.lease] = None
                self._waiting.move_to_end(slot.lease, last=False)
            del self._held[slot.lease]
            slot.lease = None
        for call in filter(None, calls):
            settle(call.future, error=loss())
        if refusal is None:
            self._returning[slot] = None
            return
        self._returning.pop(slot, None)
        self._slots.remove(slot)
        if self._slots:
            report = f"{messages.describe(failure)}\n  {refusal}"
            log.warning("envherd: AsyncEnvs goes on with %d envs, after %s", len(self._slots), report)
        else:
            self.exhausted = functools.partial(_no_env_left, failure, refusal)

    def hand_out(self) -> None:
        """Find the envs that have come free, and give them to those who have waited longest."""
        for slot in list(self._returning):
            if slot.worker.ready:
                self._take_back(slot)
        for slot in [slot for slot in self._promised if slot.worker.ready]:
            self._give(slot, self._promised.pop(slot))
        while self._waiting and self._free:
            lease, _ = self._waiting.popitem(last=False)
            slot = next(iter(self._free))
            if lease.fresh:
                slot = next((each for each in self._free if not each.used), slot)
            del self._free[slot]
            slot.lease = lease
            self._held[lease] = slot
            if lease.fresh and slot.used:
                slot.used = False
                self._promised[slot] = lease
                self._group.renew(slot.worker)
            else:
                self._give(slot, lease)
        if self._waiting:
            self._warn_of_deadlock()

    def _give(self, slot: _Slot, lease: Lease) -> None:
        slot.used = True
        self._last_handed_out = monotonic()
        settle(lease.future, slot.worker.index)

    def _take_back(self, slot: _Slot) -> None:
        limit = self._group.memory_limit
        if slot.call is not None:
            self._replace_if_stuck(slot, slot.call)
        # A new env is handed out whatever its size, or it could be replaced for ever.
        elif limit is not None and slot.used and limit.is_passed(slot.worker):
            slot.used = False
            self._group.replace_large(slot.worker)
        else:
            del self._returning[slot]
            self._free[slot] = None

    def _replace_if_stuck(self, slot: _Slot, call: Call) -> None:
        """A `timeout` says how long a call may take. Without one, each hang would cost an env for good."""
        if self._group.options.timeout is not None or not call.future.cancelled():
            return
        if slot.unwanted_since is None:
            slot.unwanted_since = monotonic()
        elif monotonic() - slot.unwanted_since > PATIENCE:
            self._take_call(slot)
            slot.used = False
            self._group.replace(
                slot.worker,
                f"its env is still inside {call.name}, {PATIENCE:g} seconds after a task gave up that call and the "
                "env. To allow a call longer, pass timeout=.",
            )

    def _warn_of_deadlock(self) -> None:
        """Only a warning, since a task may yet be cancelled, or have another give its env back."""
        warn_after = self._group.options.warn_after or math.inf
        if monotonic() - self._last_handed_out < warn_after:
            return
        self._last_handed_out = monotonic()
        waiting = {lease.task for lease in self._waiting}
        if all(slot.lease is not None and slot.lease.task in waiting for slot in self._slots):
            self._last_handed_out = math.inf
            output.warn(
                f"envherd: each of the {len(self._slots)} envs is held by a task that waits in acquire() for another, "
                "so none can come free. Raise num_envs, or let fewer such tasks run at once. Still waiting."
            )

    def awaited(self) -> list[WorkerHandle]:
        starting = [slot.worker for slot in (*self._returning, *self._promised) if not slot.worker.ready]
        return [slot.worker for slot in self._busy] + starting

    def unanswered(self) -> list[Lease | Call]:
        """At the end: all who still wait."""
        calls = (call for slot in self._slots for call in (slot.call, slot.next_call) if call is not None)
        return [*self._promised.values(), *self._waiting, *calls]
