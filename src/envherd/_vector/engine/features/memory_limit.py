"""Replaces a worker that has passed `max_worker_memory`, when one of its episodes has ended."""

from __future__ import annotations

import numpy as np

from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.system.interrupts import uninterrupted
from envherd._vector.engine.history import History
from envherd._vector.engine.listeners import Listeners
from envherd._vector.engine.placement import Placement
from envherd._vector.engine.recovery import Recovery
from envherd._vector.engine.transports import Transport
from envherd._vector.replay.episodes import Appended, Snapshot
from envherd._vector.replay.log import Progress
from envherd._vector.service import EnvService


def _hand_over(service: EnvService, ended: list[int]) -> dict[int, tuple[Snapshot, Appended]]:
    """In the worker. An env that has only lost a life is left out: its game is to be replayed."""
    recorders = {env: service.recorders[env] for env in ended if not service.slots[env].interrupted}
    return {
        env: (recorder.snapshot(), recorder.kept.take_appended())
        for env, recorder in recorders.items()
        if not recorder.game_goes_on
    }


class MemoryReplacement:
    def __init__(
        self,
        group: WorkerGroup,
        placement: Placement,
        transport: Transport,
        history: History,
        recovery: Recovery,
        listeners: Listeners,
    ) -> None:
        self._group = group
        self._placement = placement
        self._transport = transport
        self._history = history
        self._recovery = recovery
        self._ended_in_task = np.zeros(transport.layout.num_envs, bool)
        listeners.before_step.append(self._replace_large_workers)
        # Where the user resets each env, the reset hides by the next step that an episode has ended.
        listeners.before_reset.insert(0, lambda envs, arguments: self._replace_large_workers())
        listeners.advanced.append(self._advanced)

    def _advanced(self, progress: Progress) -> None:
        self._ended_in_task[progress.envs.start : progress.envs.stop] |= progress.ended

    def _replace_large_workers(self) -> None:
        limit = self._group.memory_limit
        assert limit is not None
        buffer = self._transport.current
        ended = buffer.terminations | buffer.truncations | self._ended_in_task
        self._ended_in_task[:] = False
        for worker in self._placement.by_worker(np.flatnonzero(ended).tolist()):
            if not worker.requests and not worker.failure and not worker.interrupted and limit.is_passed(worker):
                self._replace(worker)

    def _replace(self, worker: WorkerHandle) -> None:
        self._transport.signal = None
        awaiting_reset = self._recovery.awaiting_reset()
        ended = [env for env in worker.envs if awaiting_reset[env]]
        (answer,) = self._group.call([worker], "extend", _hand_over, ended)
        with uninterrupted():
            for env, (snapshot, appended) in answer.items():
                self._history.note_kept(env, snapshot, appended)
            handovers = {env: snapshot for env, (snapshot, _) in answer.items()}
            self._group.replace_large(worker, self._recovery.after_handover(worker, handovers))
