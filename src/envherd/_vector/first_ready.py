"""First-ready stepping: envs are sent actions, and received, a few at a time."""

from __future__ import annotations

import multiprocessing
from collections.abc import Sequence
from time import monotonic
from typing import Any

from envherd._runtime.channel import REPLY
from envherd._runtime.interrupts import uninterrupted
from envherd._runtime.worker import Worker
from envherd._vector import protocol
from envherd._vector.engine import Engine, Report


class FirstReady:
    """Tracks the envs that are in flight. `recv` returns all that are ready, so that none can starve."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._flights: dict[int, tuple[Worker, list[int]]] = {}
        self._landed: list[int] = []
        self._report = Report()
        self.out: set[int] = set()
        """The envs that have been sent an action, and not yet received."""

    def send(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        engine = self._engine
        engine.settle()
        if again := self.out.intersection(envs):
            raise ValueError(f"envs {sorted(again)} were already sent an action: `recv` them before sending another")
        requests = engine.requests(protocol.STEP, envs, actions)
        with uninterrupted():
            self.out.update(envs)
            for lane, members, request in requests:
                tag = engine.group.new_tag()
                self._flights[tag] = lane.worker, members
                engine.group.send(lane.worker, tag, request)

    def _collect(self) -> None:
        """Take in the replies that have come. Only then may a restart look at the last good observations."""
        engine, troubled = self._engine, []
        with uninterrupted():
            for tag, (worker, envs) in list(self._flights.items()):
                worker.process.drain()
                answer = worker.inbox.get(tag)
                if answer is not None and answer[0] == REPLY:
                    engine.unpack(worker.take(tag), self._report)
                    engine.frame.copy_rows(engine.frames[engine.spare], envs)
                    self._landed += envs
                    del self._flights[tag]
                elif answer is not None or worker.failure is not None:
                    troubled.append(tag)
        for tag in troubled:
            worker, envs = self._flights[tag]
            try:
                engine.group.mend(worker, tag, engine.revive, fragile=True)
            except Exception:  # these envs are no longer in flight; the others go on
                del self._flights[tag], worker.requests[tag]
                self.out.difference_update(envs)
                raise

    def recv(self, min_envs: int, timeout: float | None) -> tuple[list[int], Report]:
        """The envs that are ready, in order, and their infos. Their results are in the engine's frame."""
        if min_envs > len(self.out):
            raise ValueError(
                f"min_envs is {min_envs}, but only {len(self.out)} envs have been sent an action, "
                "so `recv` would wait for ever"
            )
        group = self._engine.group
        deadline = None if timeout is None else monotonic() + timeout
        group.keep_watch()
        in_time = True
        try:
            while True:
                self._collect()
                if len(self._landed) >= min_envs:
                    break
                if not in_time:
                    raise multiprocessing.TimeoutError(f"The call to `recv` has timed out after {timeout} second(s).")
                in_time = group.wait([worker for worker, _ in self._flights.values()], deadline)
        except KeyboardInterrupt:
            self._engine.interrupted = True
            raise
        result = sorted(self._landed), self._report
        self._landed, self._report, self.out = [], Report(), self.out.difference(self._landed)
        return result

    def abandon(self) -> None:
        """Forget every env in flight, before a reset."""
        for tag, (worker, _) in self._flights.items():
            worker.requests.pop(tag, None)
        self._flights, self._landed, self._report, self.out = {}, [], Report(), set()
