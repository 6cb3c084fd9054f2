"""An evaluation's slots, as the rows of the loop in `_pacing.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from envherd._pacing import Candidates
from envherd._runtime.system import openmp
from envherd._suite import batches
from envherd._suite.batches import Episodes
from envherd._suite.plan import SuiteSpec
from envherd._suite.slots import EpisodeScheduler, EpisodeSlot, State

Act = Callable[[Any, Episodes], Any]


class SlotRows:
    """The `Rows` of an evaluation. The loop ends when every episode has ended or has been given up."""

    def __init__(self, act: Act, plan: SuiteSpec, scheduler: EpisodeScheduler, on_turn: Callable[[], None]) -> None:
        self._act = act
        self._plan = plan
        self._group = scheduler.group
        self._scheduler = scheduler
        self._on_turn = on_turn

    def look(self) -> Iterable[Candidates[EpisodeSlot]] | None:
        """The earliest task goes first.

        Its last few episodes cost their calls whenever they are played, and once they are over, their slots fill the
        next task's batches. That task still gets the policy while they are busy.
        """
        self._group.keep_watch()
        goes_on = self._scheduler.advance()
        self._on_turn()
        if not goes_on:
            return None
        live = [slot for slot in self._scheduler.slots if slot.state is not State.FREE]
        tasks = sorted({slot.task for slot in live if slot.task is not None}, key=lambda t: self._plan.tasks[t].number)
        return (_candidates([slot for slot in live if slot.task == task]) for task in tasks)

    def wait(self, deadline: float | None) -> None:
        self._scheduler.wait(deadline)

    def act(self, rows: list[EpisodeSlot]) -> dict[EpisodeSlot, list[Any]]:
        batch = sorted(rows, key=lambda slot: slot.worker.index)
        task = batch[0].task
        spaces = batch[0].spaces
        assert task is not None and spaces is not None
        turns = [slot.turn for slot in batch if slot.turn is not None]
        observations = batches.stack([turn.observation for turn in turns], spaces.observation, task)
        episodes = Episodes(
            task=task,
            seeds=np.array([slot.jobs[0].seed for slot in batch], np.int64),
            steps=np.array([turn.steps for turn in turns], np.int64),
            slots=np.array([slot.worker.index for slot in batch], np.int64),
            infos=[turn.info for turn in turns],
        )
        if not openmp.is_held():
            self._group.share_cores()
        actions = self._act(observations, episodes)
        return dict(zip(batch, batches.split(actions, spaces.action, len(batch), self._plan.chunk, task), strict=True))

    def send(self, rows: list[EpisodeSlot], actions: dict[EpisodeSlot, list[Any]]) -> None:
        spaces = rows[0].spaces
        assert spaces is not None
        chunks = list(actions.values())
        self._scheduler.step(list(actions), chunks, batches.are_sound(chunks, spaces.action))


def _candidates(live: list[EpisodeSlot]) -> Candidates[EpisodeSlot]:
    return Candidates(
        ready=sorted((slot for slot in live if slot.state is State.READY), key=lambda slot: slot.since),
        due=[_due(slot) for slot in live if slot.state is not State.READY],
        step_seconds=[slot.seconds[State.STEPPING] for slot in live if State.STEPPING in slot.seconds],
    )


def _due(slot: EpisodeSlot) -> float:
    """When a slot should next be ready, if it is on its way to that. What has not been timed yet counts as quick."""
    if slot.state in (State.STEPPING, State.RESETTING):
        return slot.since + slot.seconds.get(slot.state, 0.0)
    return math.inf
