"""Lets the event loop make a quick call by itself, while the supervising thread sleeps.

By way of that thread a call costs four wakeups: of the thread, the worker, the thread again and the loop. Here it
costs one, the worker's. The loop sends the request, and looks for the answer in each of its next turns. So other
tasks run meanwhile, and it works on any loop, for it needs no `add_reader`.

The loop handles only small, plain data, and so runs no code of the user's and takes only microseconds. It leaves all
else to the thread, and also an answer that is late.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable
from time import perf_counter

from envherd._async import pieces
from envherd._async.calls import PLAIN, name_prefix
from envherd._async.leases import Leases, LeaseSlot
from envherd._async.orders import EnvCall
from envherd._runtime.ipc.channel import REPLY
from envherd._runtime.ipc.status import BEGAN_AT_NS, DONE_AT_NS
from envherd._runtime.serialization import pickling
from envherd._runtime.system.interrupts import uninterrupted

# A call is expected to be quick if the env's last one took at most so many nanoseconds.
QUICK_NS = 200_000
# The seconds for which the loop looks for the answer.
LOOK_FOR = 0.0005


class Shortcut:
    """Whoever has its lock may touch the leases and the channels.

    The supervising thread makes it, has the lock from then on, and sleeps inside `with shortcut:`, which lets go of it.
    The loop never waits for the lock. Ctrl-C is held back while the loop has it, or the thread might never get it back.
    """

    def __init__(self, leases: Leases, nudge: Callable[[], None]) -> None:
        self._leases = leases
        self._nudge = nudge
        self._lock = threading.Lock()
        self._lock.acquire()

    def __enter__(self) -> None:
        self._lock.release()

    def __exit__(self, *_: object) -> None:
        self._lock.acquire()

    def send(self, call: EnvCall) -> bool:
        """On the loop. If it returns False, nothing has been done, and the call is for the thread."""
        with uninterrupted():
            if not self._lock.acquire(blocking=False):
                return False
            try:
                return self._send(call)
            finally:
                self._lock.release()

    def _send(self, call: EnvCall) -> bool:
        slot = self._leases.held.get(call.lease)
        if slot is None or slot.call is not None:
            return False
        words = slot.worker.process.status.words
        arguments = call.args, call.kwargs
        if words[DONE_AT_NS] - words[BEGAN_AT_NS] > QUICK_NS or not pieces.is_small(arguments):
            return False
        data = pickling.dumps_if_data(arguments)
        if data is None:
            return False
        call.request = name_prefix(call) + data
        self._leases.send(slot, call)
        call.future.get_loop().call_soon(self._look, slot, call, perf_counter() + LOOK_FOR)
        return True

    def _look(self, slot: LeaseSlot, call: EnvCall, deadline: float) -> None:
        """If this never runs, because the loop has stopped, the thread finds the answer at its next regular look."""
        with uninterrupted():
            if not self._lock.acquire(blocking=False):
                self._nudge()
                return
            try:
                slot.worker.process.drain()
                if not self._is_for_the_loop(slot, call):
                    self._nudge()
                elif slot.worker.inbox:
                    self._take_answer(slot, call)
                elif perf_counter() < deadline:
                    call.future.get_loop().call_soon(self._look, slot, call, deadline)
                else:
                    self._nudge()
            finally:
                self._lock.release()

    def _is_for_the_loop(self, slot: LeaseSlot, call: EnvCall) -> bool:
        """Whether its holder still waits for it, and nothing has come but a plain answer: not even a warning."""
        is_awaited = slot.call is call and call.lease in self._leases.held and not call.future.done()
        is_plain = all(kind == REPLY and body.endswith(PLAIN) for kind, body in slot.worker.inbox.values())
        return is_awaited and is_plain and not self._leases.group.has_events

    def _take_answer(self, slot: LeaseSlot, call: EnvCall) -> None:
        ((_, answer),) = self._leases.group.requests.take_in_order(slot.worker)
        call.future.set_result(pickle.loads(answer))
        slot.call = None
