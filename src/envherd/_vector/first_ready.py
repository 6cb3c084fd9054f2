"""First-ready stepping: envs are sent actions, and received, a few at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from envherd._runtime.channel import Payload
from envherd._runtime.flights import Flights
from envherd._runtime.interrupts import uninterrupted
from envherd._runtime.worker import Worker
from envherd._vector import checks, protocol
from envherd._vector.engine import Engine
from envherd._vector.infos import Report


class FirstReady(Flights[list[int]]):
    """Tracks the envs that are in flight. `recv` returns all that are ready, so that none can starve."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.group)
        self._engine = engine
        self._landed: list[int] = []
        self._report = Report()
        self.out: set[int] = set()
        """The envs that have been sent an action, and not yet received."""

    def send(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        self._engine.settle()
        checks.check_unsent(envs, self.out)
        requests = self._engine.requests(protocol.STEP, envs, actions)
        with uninterrupted():
            self.out.update(envs)
            for lane, members, request in requests:
                self.launch(lane.worker, request, members)

    def land(self, worker: Worker, note: list[int], answer: Payload) -> None:
        engine = self._engine
        engine.unpack(answer, self._report)
        engine.frame.copy_rows(engine.frames[engine.spare], note)
        self._landed += note

    def mend(self, worker: Worker, tag: int) -> None:
        try:
            self.group.mend(worker, tag, self._engine.revive, fragile=True)
        except Exception:
            self.out.difference_update(self.flying[tag][1])
            raise

    def recv(self, min_envs: int, timeout: float | None) -> tuple[list[int], Report]:
        """The envs that are ready, in order, and their infos. Their results are in the engine's frame."""
        checks.check_min_envs(min_envs, len(self.out))
        self.wait(lambda: len(self._landed) >= min_envs, timeout)
        result = sorted(self._landed), self._report
        self._landed, self._report, self.out = [], Report(), self.out.difference(self._landed)
        return result

    def abandon(self) -> None:
        super().abandon()
        self._landed, self._report, self.out = [], Report(), set()
