"""The shortest way to ask all workers the same thing, for loops in which a microsecond counts.

A lockstep signal is a request of one byte. It travels in a single word of shared memory, and if its answer is empty,
that is just the worker's DONE counter. It must only be sent to workers that have nothing else to do.

The caller writes what the request needs and then the word. A worker writes its results, then ANSWERING if it sends a
reply, and DONE last. So once DONE shows the request's id, the results are whole and ANSWERING is final.

For a cheap env, framing a message costs as much as stepping. The caller also shares a core with one worker, so it runs
with cold caches, at about a third of the speed that a microbenchmark shows. That is why no barrier follows a signal or
its empty answer: each side looks for a sleeper again once the other is overdue.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from envherd._runtime.ipc.channel import LOCKSTEP, READER_ASLEEP, REPLY, WEAK_ORDER, WRITER_STUCK, Payload, fence
from envherd._runtime.ipc.group_wakeup import LISTENING, GroupWakeup, sleeper
from envherd._runtime.ipc.polling import Poller
from envherd._runtime.ipc.status import ANSWERING, DONE, DONE_AT_NS
from envherd._runtime.system import machine

yield_core = machine.yield_core
# Turns in which our own workers keep the core are no loss, but nothing supervises them meanwhile.
_MAX_POLL = 0.01
_OVERDUE = 15  # turns
# About as long as a turn takes in which the workers on our core, having finished, only hand it back.
_SPINS = range(200)


class LockstepSignal:
    """Signals local workers. The views of a lost worker's memory are released, and raise ValueError.

    After a worker's turn on the core this code runs cold, at a third of its speed. So `send` and `poll` do little.
    """

    def __init__(self, channels: Sequence[Any], poller: Poller) -> None:
        self._senders = [(end.outward, end) for end in channels]
        self._receivers = [(end.status.words, end) for end in channels]
        self._woken: dict[object, int] = {}
        self._poller = poller
        self.request_id = self.code = 0

    def send(self, request_id: int, code: int) -> None:
        """With no barrier after the stores, this can miss a worker that falls asleep just now: see `_wake_missed`."""
        if WEAK_ORDER:
            fence()
        word = request_id << 8 | code
        self.request_id = request_id
        self.code = code
        for outward, end in self._senders:
            try:
                end.last_sent = request_id
                outward[LOCKSTEP] = word
                if outward[READER_ASLEEP]:
                    self._woken[end] = request_id
                    end.wake()
            except ValueError:
                continue

    def _wake_missed(self) -> None:
        fence()
        for _, end in self._senders:
            was_woken = self._woken.get(end) == self.request_id
            if end.outward[READER_ASLEEP] and not was_woken and end.status.words[DONE] != self.request_id:
                self._woken[end] = self.request_id
                end.wake()

    def poll(self) -> Sequence[Payload] | None:
        """The answers that are not empty. None, with nothing taken, if any is slow or is an error: see `hand_over`."""
        request_id = self.request_id
        quiet = True
        began = perf_counter()
        try:
            for words, end in self._receivers:
                if words[DONE] != request_id:
                    if self._poller.turns:
                        yield_core()
                    if words[DONE] != request_id and not self._poll_on(words, end, began):
                        return None
                if WEAK_ORDER:
                    fence()
                if words[ANSWERING] == request_id:
                    quiet = False
        except ValueError:
            return None
        if perf_counter() - began > self._poller.too_long:
            # A long wait is no loss if our own workers had the core. It is one if their answers lay there unseen.
            last = max(words[DONE_AT_NS] for words, _ in self._receivers) / 1e9
            if perf_counter() - last > self._poller.too_long / 2:
                self._poller.starved(began)
        return () if quiet else self._take_answers()

    def _poll_on(self, words: memoryview, end: Any, began: float) -> bool:
        """Poll until one worker has answered, or give up. An answer that does not fit the ring needs us to read."""
        request_id = self.request_id
        for turn in self._poller.turns:
            for _ in _SPINS:
                if words[DONE] == request_id:
                    return True
            yield_core()
            if words[DONE] == request_id:
                return True
            if turn == _OVERDUE:
                self._wake_missed()
            if perf_counter() - began > _MAX_POLL or end.inward[WRITER_STUCK]:
                break
        return False

    def _take_answers(self) -> list[Payload] | None:
        answered = [end for words, end in self._receivers if words[ANSWERING] == self.request_id]
        for end in answered:
            end.drain()
            kind, _ = end.inbox.get(self.request_id, (None, b""))
            if kind != REPLY:
                return None
        return [end.inbox.pop(self.request_id)[1] for end in answered]

    def hand_over(self) -> None:
        """Have the answers to the last signal arrive in the inboxes, as those to any request do."""
        self._wake_missed()
        for _, end in self._senders:
            end.awaited_signal = self.request_id


class CrowdedSignal(LockstepSignal):
    """For many workers to a core. Nobody polls: see `group_wakeup`."""

    def __init__(self, channels: Sequence[Any], poller: Poller, wakeup: GroupWakeup) -> None:
        super().__init__(channels, poller)
        self._wake_all = wakeup.wake_all
        self._sleepers: dict[object, Callable[[float], object]] = {}
        self._in_waiting_order = list(self._receivers)

    def send(self, request_id: int, code: int) -> None:
        if WEAK_ORDER:
            fence()
        word = request_id << 8 | code
        self.request_id = request_id
        self.code = code
        unreached = []
        for outward, end in self._senders:
            try:
                end.last_sent = request_id
                outward[LOCKSTEP] = word
                if outward[READER_ASLEEP] != LISTENING:
                    unreached.append(end)
            except ValueError:
                continue
        self._wake_all()
        for end in unreached:
            end.wake()

    def _wake_missed(self) -> None:
        """`send` misses nobody, unless Ctrl-C cuts it short. The back end then wakes them at its next look."""

    def poll(self) -> Sequence[Payload] | None:
        request_id = self.request_id
        deadline = perf_counter() + _MAX_POLL
        quiet = True
        slowest = 0
        try:
            for place, (words, end) in enumerate(self._in_waiting_order):
                if words[DONE] != request_id:
                    slowest = place
                    if not self._sleep_on(words, end, deadline):
                        return None
                if WEAK_ORDER:
                    fence()
                if words[ANSWERING] == request_id:
                    quiet = False
        except ValueError:
            return None
        if slowest:  # it will probably be the last again, and then one sleep is enough
            order = self._in_waiting_order
            self._in_waiting_order = [order[slowest], *order[:slowest], *order[slowest + 1 :]]
        return () if quiet else self._take_answers()

    def _sleep_on(self, words: memoryview, end: Any, deadline: float) -> bool:
        """Sleep until one worker has answered, or give up."""
        if (sleep := self._sleepers.get(end)) is None:
            sleep = self._sleepers[end] = sleeper(end)
        try:
            end.ask_for_wakeup(True)
            while words[DONE] != self.request_id:
                left = deadline - perf_counter()
                if left <= 0 or end.inward[WRITER_STUCK] or (sleep(1000 * left) and not end.clear_wakeup()):
                    return False
        finally:
            end.ask_for_wakeup(False)
        return True
