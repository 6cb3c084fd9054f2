"""A group's rollout, in lockstep. It is the same in a worker and in the caller: only the `Envs` differ."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from envherd._collector.batch import BatchPart
from envherd._collector.plan import Group, Plan
from envherd._collector.policy.acting import Policy, ReadWeights
from envherd._collector.recording import Recording
from envherd._runtime.worker.randomness.generators import global_states, set_global_states
from envherd._vector.buffers.step_buffer import Array

# As the rows of a buffer or of a choice, when these hold just one group.
ALL_ROWS = slice(None)


class Envs(Protocol):
    """A group's envs, as its rollout steps them. Between the two calls, other groups may have their turns."""

    def send(self, actions: Any) -> None:
        """Begin a step."""

    def receive(self, recording: Recording) -> Array | None:
        """Finish it, and give the process the group's generators again. Returns what `recording.take` does."""


def play(turns: deque[Rollout]) -> None:
    """Give each rollout its turn, until all are finished. After Ctrl-C, call it again with the same queue."""
    while turns:
        rollout = turns[0]
        try:
            rollout.advance()
        except Exception as error:
            rollout.policy.name_in(error)
            raise
        if rollout.part is None:
            turns.rotate(-1)
        else:
            turns.popleft()


class Rollout:
    """One group's way through one batch.

    Attributes:
        part: its result, once it is finished. The group has then been given its new state.
    """

    def __init__(
        self,
        plan: Plan,
        group: Group,
        policy: Policy,
        envs: Envs,
        version: int,
        read_weights: ReadWeights,
        into: Sequence[Array | None] | None = None,
    ) -> None:
        """For `into`, see `Recording`."""
        self._group = group
        self.policy = policy
        self.envs = envs
        self._load_policy = functools.partial(policy.load, version, read_weights)
        self.recording = Recording(plan, group.envs, group.state, into)
        # The envs whose episodes have ended, until the policy has been told.
        self._done = group.state.begun_anew
        self._sent = False
        self.part: BatchPart | None = None

    def advance(self) -> None:
        """One turn: take the results of the step that is under way, and begin the next."""
        recording = self.recording
        policy = self.policy
        if self._sent:
            self._done = self.envs.receive(recording)
            self._sent = False
        elif not recording.step:
            set_global_states(self._group.state.generators)
            self._load_policy()
        if self._done is not None:
            policy.reset(self._done)
            self._done = None
        if recording.is_full:
            state = dataclasses.replace(recording.part.state, generators=global_states(), policy=policy.state())
            self.part = dataclasses.replace(recording.part, state=state)
            self._group.state = state
        else:
            choice = policy.choose([recording])
            self.envs.send(policy.for_envs(choice))
            recording.note_choice(choice, ALL_ROWS)
            self._sent = True
