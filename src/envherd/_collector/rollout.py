"""The rollout loop. It is the same in a worker and in the caller: only the `Envs` differ."""

from __future__ import annotations

import copy
import functools
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from envherd._collector.batch import End, Part
from envherd._collector.infos import InfoRows, whole_info
from envherd._collector.plan import Group, GroupState, Plan
from envherd._collector.policy import Policy, ReadWeights
from envherd._runtime.serialization import pickling
from envherd._runtime.worker.randomness.generators import global_states, set_global_states
from envherd._vector.buffers.leaves import is_array, leaves, nest
from envherd._vector.buffers.rewards import RewardReader
from envherd._vector.buffers.schemas import objects
from envherd._vector.buffers.step_buffer import Array, StepBuffer


class Envs(Protocol):
    """A group's envs, as its rollout steps them. Between the two calls, other groups may have their turns.

    Attributes:
        rows: the group's, in the buffer that `receive` returns.
    """

    rows: slice

    def send(self, actions: Any) -> None:
        """Begin a step."""

    def receive(self) -> StepBuffer:
        """Finish it, tell the rollout of its infos and ends, and give the process the group's generators again."""

    def resume(self) -> None:
        """After Ctrl-C, give the process the generators that it had at the last `send`."""


def observations_of(buffer: StepBuffer, rows: slice, space: spaces.Space[Any]) -> list[Array]:
    """For each leaf, these rows: a view, or an array of objects."""
    arrays = (array[rows] for array in buffer.observed)
    if not buffer.has_pickles:
        return list(arrays)
    others = zip(*(pickling.loads(data or b"") for data in buffer.pickles[rows]), strict=True)
    return [next(arrays) if is_array(leaf.space) else objects(next(others)) for leaf in leaves(space)]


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
        step: how many steps are finished.
        infos: where the envs' infos go.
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
        """`into` is where the observations go, if that is memory which the caller shares."""
        self._plan = plan
        self._group = group
        self.policy = policy
        self.envs = envs
        self._load_policy = functools.partial(policy.load, version, read_weights)
        self._leaves = leaves(plan.observed)
        self._observes_one_array = is_array(plan.observed)
        self._acts_one_array = is_array(plan.acted)
        self._shared = into or [None] * len(self._leaves)
        self._observations = []
        for first, shared in zip(group.state.observations, self._shared, strict=True):
            array = np.empty((plan.steps + 1, *first.shape), first.dtype) if shared is None else shared
            array[0] = first
            self._observations.append(array)
        shape = plan.steps, len(group.envs)
        self._actions: list[Array] = []
        self._extras: dict[str, Array] = {}
        self._rewards = np.zeros(shape)
        self._reward_reader = RewardReader()
        self._terminations = np.zeros(shape, bool)
        self._truncations = np.zeros(shape, bool)
        self._valid = np.ones(shape, bool)
        self._ends: list[End] = []
        self.infos = InfoRows(plan.info_keys, group.envs, plan.steps, group.state.infos)
        # The envs whose episodes have ended, until the policy has been told.
        self._done = group.state.begun_anew
        self._sent = False
        self.step = 0
        self.part: Part | None = None

    def advance(self) -> None:
        """One turn: take the results of the step that is under way, and begin the next."""
        if self._sent:
            self._take(self.envs.receive())
            self._sent = False
        elif not self.step:
            set_global_states(self._group.state.generators)
            self._load_policy()
        if self._done is not None:
            self.policy.reset(self._done)
            self._done = None
        if self.step == self._plan.steps:
            self._finish()
        else:
            self.envs.send(self._choose())
            self._sent = True

    def _choose(self) -> Any:
        """The actions for the next step: an array with a row for each env, or a list."""
        plan = self._plan
        step = self.step
        if self._observes_one_array:
            observations = self._observations[0][step].copy()
        else:
            observations = nest(plan.observed, (array[step].copy() for array in self._observations))
        infos = self.infos.for_policy(step, plan.policy_infos) if plan.policy_infos else None
        actions, extras = self.policy.act(observations, infos)
        if not step:
            self._actions = [np.empty((plan.steps, *array.shape), array.dtype) for array in actions]
            self._extras = {name: np.empty((plan.steps, *array.shape), array.dtype) for name, array in extras.items()}
        _store(self._actions, enumerate(actions), step)
        _store(self._extras, extras.items(), step)
        # These are copies, for an env may keep or change its action.
        if self._acts_one_array:
            return actions[0].copy()
        rows = range(len(self._group.envs))
        return [nest(plan.acted, (copy.copy(array[row]) for array in actions)) for row in rows]

    def note_end(self, env: int, observation: Any, info: Any) -> None:
        """For each episode that the step under way has ended."""
        final = []
        for leaf in self._leaves:
            value = leaf.pick(observation, env)
            final.append(np.array(leaf.fit(value, env)) if is_array(leaf.space) else copy.deepcopy(value))
        self._ends.append(End(self.step, env, final, whole_info(info)))
        self.infos.note_last(env, info)
        if "worker_restarted" in info:
            self._valid[self.step, env - self._group.envs.start] = False

    def _take(self, buffer: StepBuffer) -> None:
        step = self.step
        rows = self.envs.rows
        if self._observes_one_array:
            self._observations[0][step + 1] = buffer.observed[0][rows]
        else:
            for array, last in zip(self._observations, observations_of(buffer, rows, self._plan.observed), strict=True):
                array[step + 1] = last
        if buffer.reward_vectors is None:
            self._rewards[step] = buffer.rewards[rows]
        else:
            self._take_rewards(buffer)
        if self._ends and self._ends[-1].step == step:
            self._terminations[step] = buffer.terminations[rows]
            self._truncations[step] = buffer.truncations[rows]
            self._done = self._terminations[step] | self._truncations[step]
        self.infos.next_row()
        self.step = step + 1

    def _take_rewards(self, buffer: StepBuffer) -> None:
        """Of envs with a `reward_space`. Only their rewards show whether those are vectors."""
        rewards = self._reward_reader.read(buffer, self.envs.rows)
        if not self._valid[self.step].any():  # all were made up, so they show nothing
            rewards = np.zeros(self._group.state.returns.shape, rewards.dtype)
        if rewards.shape != self._rewards.shape[1:]:  # all before were zeros
            self._rewards = np.zeros((self._plan.steps, *rewards.shape), rewards.dtype)
        self._rewards[self.step] = rewards

    def _count_episodes(self) -> tuple[list[End], Array, Array]:
        """The ends with their returns and lengths, and those of the episodes that go on.

        Rewards are added up one by one, so that a return is the same wherever the batches are cut.
        """
        state = self._group.state
        vectors = self._rewards.ndim > 2
        zero = np.zeros(self._rewards.shape[2:]) if vectors else 0.0
        rewards = self._rewards.swapaxes(0, 1) if vectors else self._rewards.T.tolist()
        returns = [zero + total for total in state.returns.tolist()]
        lengths = state.lengths.tolist()
        counted = [0] * len(returns)
        ends = []
        for step, env, observation, info, _, _ in self._ends:
            row = env - self._group.envs.start
            total = _added(returns[row], rewards[row][counted[row] : step + 1])
            length = lengths[row] + step - counted[row] + int(self._valid[step, row])
            ends.append(End(step, env, observation, info, total, length))
            returns[row] = zero
            lengths[row] = 0
            counted[row] = step + 1
        for row, since in enumerate(counted):
            returns[row] = _added(returns[row], rewards[row][since:])
            lengths[row] += self._plan.steps - since
        return ends, np.array(returns), np.array(lengths)

    def _finish(self) -> None:
        plan = self._plan
        ends, returns, lengths = self._count_episodes()
        state = GroupState(
            observations=[array[-1].copy() for array in self._observations],
            infos={key: self.infos.row(key, plan.steps) for key in plan.info_keys},
            returns=returns,
            lengths=lengths,
            generators=global_states(),
            policy=self.policy.state(),
        )
        pairs = zip(self._observations, self._shared, strict=True)
        self.part = Part(
            group=self._group.index,
            observations=[own if shared is None else None for own, shared in pairs],
            actions=self._actions,
            extras=self._extras,
            rewards=self._rewards,
            terminations=self._terminations,
            truncations=self._truncations,
            valid=self._valid,
            infos={key: self.infos.of_steps(key) for key in plan.infos},
            seen={key for key in plan.infos if self.infos.has_seen(key)},
            ends=ends,
            state=state,
        )
        self._group.state = state


def _store(arrays: Any, values: Iterable[tuple[Any, Array]], step: int) -> None:
    for key, value in values:
        if value.dtype != arrays[key].dtype:  # so that nothing is cut to fit the first step's
            arrays[key] = arrays[key].astype(np.result_type(arrays[key], value))
        arrays[key][step] = value


def _added(total: Any, rewards: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, rewards, total)
