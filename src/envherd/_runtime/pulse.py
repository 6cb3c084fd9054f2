"""The shortest way to ask all workers the same thing, for loops in which a microsecond counts.

A pulse is a request of one byte. It travels in a single word of shared memory, and if its answer is empty,
that is just the worker's DONE counter. It must only be sent to workers that have nothing else to do.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from envherd._runtime.channel import PULSE, READER_ASLEEP, REPLY, WEAK_ORDER, WRITER_STUCK, Payload, fence
from envherd._runtime.polling import Poller
from envherd._runtime.status import ANSWERING, DONE, DONE_AT_NS
from envherd._runtime.system import yield_core
from envherd._runtime.worker import Worker

# Turns in which our own workers keep the core are no loss, but nothing supervises them meanwhile.
_LONGEST_POLL = 0.01
_OVERDUE = 15  # turns
# About as long as a turn takes in which the workers on our core, having finished, only hand it back.
_SPINS = range(200)


class Pulser:
    """Pulses local workers. The views of a lost worker's memory are released, and raise ValueError.

    After a worker's turn on the core this code runs cold, at a third of its speed. So `send` and `poll` do little.
    """

    def __init__(self, workers: Sequence[Worker], poller: Poller) -> None:
        self._ends: list[Any] = [worker.process for worker in workers]
        self._senders = [(worker, end.outward, end) for worker, end in zip(workers, self._ends, strict=True)]
        self._hearers = [(end.status.words, end) for end in self._ends]
        self._rung: dict[object, int] = {}
        self._poller = poller
        self._lock = threading.Lock()
        self.tag = self.code = self._given_up = 0

    def send(self, tag: int, code: int) -> None:
        """With no barrier after the stores, this can miss a worker that falls asleep just now: see `_rouse`."""
        if WEAK_ORDER:
            fence(self._lock)
        self.tag, self.code, word = tag, code, tag << 8 | code
        for worker, outward, end in self._senders:
            try:
                worker.last_sent, outward[PULSE] = tag, word
                if outward[READER_ASLEEP]:
                    self._rung[end] = tag
                    end.ring()
            except ValueError:
                continue

    def _rouse(self) -> None:
        """Once an answer is overdue: wake the workers that `send` has missed."""
        fence(self._lock)
        for end in self._ends:
            if end.outward[READER_ASLEEP] and self._rung.get(end) != self.tag != end.status.words[DONE]:
                self._rung[end] = self.tag
                end.ring()

    def poll(self) -> bool:
        """Poll until all have answered. True if they have, and every answer is empty."""
        tag, quiet, began = self.tag, True, perf_counter()
        try:
            for words, end in self._hearers:
                if words[DONE] != tag:
                    if self._poller.turns:
                        yield_core()
                    if words[DONE] != tag and not self._poll_on(words, end, began):
                        return False
                if WEAK_ORDER:
                    fence(self._lock)
                if words[ANSWERING] == tag:
                    quiet = False
        except ValueError:
            return self._give_up()
        if perf_counter() - began > self._poller.too_long:
            self._judge_delay(began)
        return quiet

    def _poll_on(self, words: memoryview, end: Any, began: float) -> bool:
        """Poll until one worker has answered, or give up. An answer that does not fit the ring needs us to read."""
        tag = self.tag
        for turn in self._poller.turns:
            for _ in _SPINS:
                if words[DONE] == tag:
                    return True
            yield_core()
            if words[DONE] == tag:
                return True
            if turn == _OVERDUE:
                self._rouse()
            if perf_counter() - began > _LONGEST_POLL or end.inward[WRITER_STUCK]:
                break
        return self._give_up()

    def _give_up(self) -> bool:
        self._given_up = self.tag
        self._rouse()
        return False

    def _judge_delay(self, began: float) -> None:
        """A long wait is no loss if our own workers had the core. It is one if their answers lay there unseen."""
        last = max(end.status.words[DONE_AT_NS] for end in self._ends) / 1e9
        if perf_counter() - last > self._poller.too_long / 2:
            self._poller.starved(began)

    def collect(self) -> list[Payload] | None:
        """The answers that are not empty; or None, with nothing taken, if any is slow or is no answer."""
        tag = self.tag
        if self._given_up != tag and self.poll():
            return []
        if self._given_up == tag:
            return None
        spoke = [end for end in self._ends if end.status.words[ANSWERING] == tag]
        for end in spoke:
            end.drain()
            if end.inbox.get(tag, (None,))[0] != REPLY:
                return None
        return [end.inbox.pop(tag)[1] for end in spoke]
