"""The loop that calls the policy for the slots that are ready."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.system import openmp
from envherd._suite import batches
from envherd._suite.batches import Episodes
from envherd._suite.pacing import PolicyTimes
from envherd._suite.plan import SuiteSpec
from envherd._suite.slots import Slot, Slots, State

Act = Callable[[Any, Episodes], Any]


class PolicyLoop:
    def __init__(self, act: Act, plan: SuiteSpec, group: WorkerGroup, slots: Slots) -> None:
        self._act = act
        self._plan = plan
        self._group = group
        self._slots = slots
        self._times = PolicyTimes()

    def play(self, on_turn: Callable[[], None]) -> None:
        """Returns when every episode has ended or has been given up."""
        while True:
            self._group.keep_watch()
            self._slots.advance()
            on_turn()
            if all(slot.state is State.FREE for slot in self._slots.all):
                return
            batch, deadline = self._next_batch()
            if batch:
                self._serve(batch)
            else:
                self._group.wait_until(self._slots.awaited, deadline)

    def _next_batch(self) -> tuple[list[Slot], float | None]:
        """The slots to call the policy for now; or none, and until when to wait for more.

        The earliest task goes first. Its last few episodes cost their calls whenever they are played, and once they
        are over, their slots fill the next task's batches. That task still gets the policy while they are busy.
        """
        tasks = {slot.task for slot in self._slots.all if slot.task is not None and slot.state is not State.FREE}
        now = monotonic()
        for task in sorted(tasks, key=lambda name: self._plan.tasks[name].number):
            live = [slot for slot in self._slots.all if slot.task == task and slot.state is not State.FREE]
            ready = sorted((slot for slot in live if slot.state is State.READY), key=lambda slot: slot.since)
            timed = [slot.seconds[State.STEPPING] for slot in live if State.STEPPING in slot.seconds]
            pace = self._times.pace(len(live), statistics.median(timed) if timed else 0.0)
            if len(ready) < pace.rows:
                near = [due for due in map(_due, live) if abs(due - now) < pace.patience]
                if near:
                    return [], max(near) + pace.patience
            if ready:
                return sorted(ready[: pace.rows], key=lambda slot: slot.worker.index), None
        return [], None

    def _serve(self, batch: list[Slot]) -> None:
        began = monotonic()
        task = batch[0].task
        spaces = batch[0].spaces
        assert task is not None and spaces is not None
        turns = [slot.turn for slot in batch if slot.turn is not None]
        observations = batches.stack([turn.observation for turn in turns], spaces.observation, task)
        episodes = Episodes(
            task=task,
            seeds=np.array([slot.episode.seed for slot in batch if slot.episode is not None], np.int64),
            steps=np.array([turn.steps for turn in turns], np.int64),
            slots=np.array([slot.worker.index for slot in batch], np.int64),
            infos=[turn.info for turn in turns],
        )
        if not openmp.is_held():
            self._group.share_cores()
        actions = self._act(observations, episodes)
        rows = batches.split(actions, spaces.action, len(batch), self._plan.chunk, task)
        # After the split, which is where a GPU is waited for.
        self._times.note(len(batch), monotonic() - began)
        self._slots.step(batch, rows, batches.are_sound(rows, spaces.action))


def _due(slot: Slot) -> float:
    """When a slot should next be ready, if it is on its way to that. What has not been timed yet counts as quick."""
    if slot.state in (State.STEPPING, State.RESETTING):
        return slot.since + slot.seconds.get(slot.state, 0.0)
    return math.inf
