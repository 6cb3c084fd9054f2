"""The shortest way to ask all workers the same thing, for loops in which a microsecond counts.

A pulse is a request of one byte. It travels in a single word of shared memory, and if its answer is empty,
that is just the worker's DONE counter. It must only be sent to workers that have nothing else to do.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from envherd._runtime import system
from envherd._runtime.channel import HEAD, PULSE, READER_ASLEEP, REPLY, TAIL, WEAK_ORDER, Payload, fence
from envherd._runtime.polling import Poller
from envherd._runtime.status import DONE
from envherd._runtime.worker import Worker


class Pulser:
    """Pulses local workers. The views of a lost worker's memory are released, and raise ValueError."""

    def __init__(self, workers: Sequence[Worker], poller: Poller) -> None:
        ends: list[Any] = [worker.process for worker in workers]
        self._senders = [(worker, end.outward, end) for worker, end in zip(workers, ends, strict=True)]
        self._hearers = [(end.status.words, end.inward, end) for end in ends]
        self._poller = poller
        self._lock = threading.Lock()
        self.tag = self.code = 0

    def send(self, tag: int, code: int) -> None:
        if WEAK_ORDER:
            fence(self._lock)
        self.tag, self.code, word = tag, code, tag << 8 | code
        for worker, outward, _ in self._senders:
            try:
                worker.last_sent, outward[PULSE] = tag, word
            except ValueError:
                continue
        with self._lock:
            pass
        if WEAK_ORDER:
            fence(self._lock)
        for _, _, end in self._senders:
            if end.outward[READER_ASLEEP]:
                end.ring()

    def collect(self) -> list[Payload] | None:
        """The answers that are not empty; or None, with nothing taken, if any is slow or is no answer."""
        tag, turns, spoke = self.tag, iter(self._poller.turns), []
        try:
            for words, inward, end in self._hearers:
                if words[DONE] != tag:
                    for _ in turns:
                        began = perf_counter()
                        system.yield_core()
                        if perf_counter() - began > self._poller.too_long:
                            self._poller.starved(began)
                            return None
                        if words[DONE] == tag:
                            break
                    else:
                        return None
                if WEAK_ORDER:
                    fence(self._lock)
                if inward[HEAD] != inward[TAIL] or end.inbox:
                    end.drain()
                    if tag in end.inbox:
                        if end.inbox[tag][0] != REPLY:
                            return None
                        spoke.append(end.inbox)
        except ValueError:
            return None
        return [inbox.pop(tag)[1] for inbox in spoke] if spoke else []
