"""Requests that are answered in any order: the waiting behind `send` and `recv`."""

from __future__ import annotations

import abc
import multiprocessing
from collections.abc import Callable
from time import monotonic
from typing import Generic, TypeVar

from envherd._runtime.channel import REPLY, Payload
from envherd._runtime.group import Group
from envherd._runtime.interrupts import uninterrupted
from envherd._runtime.worker import Worker

Note = TypeVar("Note")


class Flights(abc.ABC, Generic[Note]):
    """A front end says what to do with each answer and each failure.

    Attributes:
        flying: by tag, the worker of each unanswered request, and what the front end noted about it.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.flying: dict[int, tuple[Worker, Note]] = {}

    @abc.abstractmethod
    def land(self, worker: Worker, note: Note, answer: Payload) -> None:
        """Take an answer. Ctrl-C is held back meanwhile, so run none of the user's code."""

    @abc.abstractmethod
    def mend(self, worker: Worker, tag: int) -> None:
        """Restart the worker of a request that has failed; or raise, which gives up on that request alone."""

    def launch(self, worker: Worker, request: Payload, note: Note) -> None:
        tag = self.group.new_tag()
        self.flying[tag] = worker, note
        self.group.send(worker, tag, request)

    def _collect(self) -> None:
        """Answers come first, so that a restart builds on the newest results."""
        troubled = []
        with uninterrupted():
            for tag, (worker, note) in list(self.flying.items()):
                worker.process.drain()
                answer = worker.inbox.get(tag)
                if answer is not None and answer[0] == REPLY:
                    del self.flying[tag]
                    self.land(worker, note, worker.take(tag))
                elif answer is not None or worker.failure is not None:
                    troubled.append((worker, tag))
        for worker, tag in troubled:
            if worker.trouble(tag) is not None:  # not if its worker has just been restarted for another
                try:
                    self.mend(worker, tag)
                except Exception:
                    del self.flying[tag], worker.requests[tag]
                    raise

    def wait(self, enough: Callable[[], bool], timeout: float | None) -> None:
        """Take in answers until there are `enough`. A timeout or Ctrl-C loses none."""
        group = self.group
        deadline = None if timeout is None else monotonic() + timeout
        group.check_open()
        group.keep_watch()
        in_time = True
        try:
            while True:
                self._collect()
                if enough():
                    return
                if not in_time:
                    raise multiprocessing.TimeoutError(f"The call to `recv` has timed out after {timeout} second(s).")
                in_time = group.wait([worker for worker, _ in self.flying.values()], deadline)
        except KeyboardInterrupt:
            group.note_interrupt()
            raise

    def abandon(self) -> None:
        """Stop wanting every answer."""
        for tag, (worker, _) in self.flying.items():
            worker.requests.pop(tag, None)
        self.flying = {}
