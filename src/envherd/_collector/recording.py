"""Stores some envs' steps as they come. Every rollout is kept in one of these, wherever it is played."""

from __future__ import annotations

import copy
import functools
import operator
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envherd._collector.batch import BatchPart, Choice, End, joined, map_extras
from envherd._collector.infos import ELAPSED_STEP, ENV_ID, InfoRows, whole_info
from envherd._collector.plan import GroupState, Plan
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.arrays import is_instance
from envherd._vector.buffers.leaves import is_array, leaves, nest
from envherd._vector.buffers.rewards import RewardReader
from envherd._vector.buffers.schemas import objects
from envherd._vector.buffers.step_buffer import Array, StepBuffer
from envherd._vector.replay.formats import count, field, require

# The key by which the info of a step says that the step was made up.
_MADE_UP = "worker_restarted"


def observations_of(buffer: StepBuffer, rows: slice, space: spaces.Space[Any]) -> list[Array]:
    """For each leaf, these rows: a view, or an array of objects."""
    arrays = [array[rows] for array in buffer.observed]
    if not buffer.has_pickles:
        return arrays
    views = iter(arrays)
    others = zip(*(pickling.loads(data or b"") for data in buffer.pickles[rows]), strict=True)
    return [next(views) if is_array(leaf.space) else objects(next(others)) for leaf in leaves(space)]


class Recording:
    """For each step: `note_choice`, then `note_end` and `infos.note` as the envs have them, then `take`.

    Attributes:
        step: how many steps are finished.
        observations: for each leaf, `[steps + 1, envs, ...]`.
        infos: where the envs' infos go.
    """

    def __init__(self, plan: Plan, envs: range, first: GroupState, into: Sequence[Array | None] | None = None) -> None:
        """`first` is where the envs stand. `into` has a whole batch's arrays, if the observations are to go there."""
        self._plan = plan
        self.envs = envs
        self._returns = first.returns
        self._lengths = first.lengths
        self.observations = []
        for row, whole in zip(first.observations, into or [None] * len(first.observations), strict=True):
            if whole is None:
                self.observations.append(np.empty((plan.steps + 1, *row.shape), row.dtype))
            else:
                self.observations.append(whole[:, envs.start : envs.stop])
            self.observations[-1][0] = row
        self._observes_one_array = is_array(plan.observed)
        shape = plan.steps, len(envs)
        self._choices: list[tuple[Choice, slice]] = []
        self._rewards = np.zeros(shape)
        self._reward_reader = RewardReader()
        self._terminations = np.zeros(shape, bool)
        self._truncations = np.zeros(shape, bool)
        self._valid = np.ones(shape, bool)
        self._ends: list[End] = []
        # For each env, the step at which its episode began. It is negative for one that began in an earlier rollout.
        self._began: list[int] = (-first.lengths).tolist()
        self.infos = InfoRows(plan.info_keys, envs, plan.steps, first.infos)
        self.step = 0
        self._supply_infos()

    @property
    def is_full(self) -> bool:
        return self.step == self._plan.steps

    # One step

    def note_choice(self, choice: Choice, rows: slice) -> None:
        """These envs have been sent `rows` of what the policy chose."""
        self._choices.append((choice, rows))

    def note_end(self, env: int, observation: Any, info: Any) -> None:
        """For each episode that the step under way has ended."""
        row = env - self.envs.start
        final = []
        for leaf in self._plan.observed_leaves:
            value = leaf.pick(observation, env)
            final.append(np.array(leaf.fit(value, env)) if is_array(leaf.space) else copy.deepcopy(value))
        self._ends.append(End(self.step, env, final, whole_info(info)))
        is_real = _MADE_UP not in info
        self._valid[self.step, row] = is_real
        if self._plan.supplied:
            values = {ENV_ID: env, ELAPSED_STEP: self.step - self._began[row] + is_real}
            info = {**{key: values[key] for key in self._plan.supplied}, **info}
        self.infos.note_last(env, info)
        self._began[row] = self.step + 1

    def take(self, buffer: StepBuffer, rows: slice) -> Array | None:
        """Finish the step. Returns a mask of the envs whose episodes it has ended, if there are any."""
        step = self.step
        if self._observes_one_array:
            self.observations[0][step + 1] = buffer.observed[0][rows]
        else:
            self._put_observations(observations_of(buffer, rows, self._plan.observed))
        if buffer.reward_vectors is None:
            self._rewards[step] = buffer.rewards[rows]
        else:
            self._take_rewards(self._reward_reader.read(buffer, rows))
        done = None
        if self._ends and self._ends[-1].step == step:
            self._terminations[step] = buffer.terminations[rows]
            self._truncations[step] = buffer.truncations[rows]
            done = self._terminations[step] | self._truncations[step]
        self._next_step()
        return done

    def _put_observations(self, observations: Sequence[Array]) -> None:
        for array, rows in zip(self.observations, observations, strict=True):
            array[self.step + 1] = rows

    def _take_rewards(self, rewards: Array) -> None:
        """For envs with a `reward_space`. A wrapper may make their rewards numbers, so real rewards set the shape."""
        if not self._valid[self.step].any():  # all were made up, so their shape means nothing
            if self.step:
                return
            rewards = np.zeros(self._returns.shape, rewards.dtype)
        if rewards.shape != self._rewards.shape[1:]:  # all before were zeros
            self._rewards = np.zeros((self._plan.steps, *rewards.shape), rewards.dtype)
        self._rewards[self.step] = rewards

    def _next_step(self) -> None:
        self.infos.next_row()
        self.step += 1
        if self._plan.supplied:
            self._supply_infos()

    def _supply_infos(self) -> None:
        for key in self._plan.supplied:
            values = self.envs if key == ENV_ID else [self.step - began for began in self._began]
            self.infos.fill(key, self.step, values)

    # The result

    def _chosen(self) -> tuple[list[Array], dict[str, Any], Array]:
        """The actions, the extras and the weights' versions, with a row for each step."""
        choices, rows = zip(*self._choices, strict=True)

        def stacked(*values: Any) -> Any:
            if is_instance(values[0], "torch", "Tensor") or is_instance(values[-1], "torch", "Tensor"):
                return joined([value[ours][None] for value, ours in zip(values, rows, strict=True)], axis=0)
            return np.array(list(map(operator.getitem, values, rows)))

        return (
            list(map(stacked, *(choice.actions for choice in choices))),
            map_extras(stacked, *(choice.extras for choice in choices)),
            np.array([choice.version for choice in choices], np.int64),
        )

    def _count_episodes(self) -> tuple[list[End], Array, Array]:
        """The ends with their returns and lengths, and those of the episodes that go on.

        Rewards are added up one by one, so that a return is the same wherever the batches are cut.
        """
        vectors = self._rewards.ndim > 2
        zero = np.zeros(self._rewards.shape[2:]) if vectors else 0.0
        rewards = self._rewards.swapaxes(0, 1) if vectors else self._rewards.T.tolist()
        returns = [zero + total for total in self._returns.tolist()]
        lengths = self._lengths.tolist()
        counted = [0] * len(returns)
        ends = []
        for step, env, observation, info, _, _ in self._ends:
            row = env - self.envs.start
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

    @functools.cached_property
    def part(self) -> BatchPart:
        """Once it is full. Its state has neither generators nor a policy."""
        plan = self._plan
        ends, returns, lengths = self._count_episodes()
        actions, extras, versions = self._chosen()
        return BatchPart(
            envs=self.envs,
            observations=list(self.observations),
            actions=actions,
            extras=extras,
            versions=versions,
            rewards=self._rewards,
            terminations=self._terminations,
            truncations=self._truncations,
            valid=self._valid,
            infos={key: self.infos.of_steps(key) for key in plan.infos},
            seen={key for key in plan.infos if self.infos.has_seen(key)},
            ends=ends,
            state=GroupState(
                observations=[array[-1].copy() for array in self.observations],
                infos={key: self.infos.row(key, plan.steps) for key in plan.info_keys},
                returns=returns,
                lengths=lengths,
                generators={},
            ),
        )

    # The stored form of one env's recording, between two steps. See docs/formats.md.

    def dump(self) -> dict[str, Any]:
        steps = self.step
        actions, extras, versions = self._chosen()
        stored = {
            "env": self.envs.start,
            "returns": self._returns,
            "lengths": self._lengths,
            "observations": [array[: steps + 1] for array in self.observations],
            "actions": actions,
            "extras": extras,
            "weights_versions": versions,
            "rewards": self._rewards[:steps],
            "terminations": self._terminations[:steps],
            "truncations": self._truncations[:steps],
            "infos": {key: [self.infos.row(key, at)[0] for at in range(steps + 1)] for key in self._plan.info_keys},
            "ends": {end.step: (end.observation, pickle.loads(end.info) if end.info else {}) for end in self._ends},
        }
        return copy.deepcopy(stored)

    @classmethod
    def load(cls, plan: Plan, stored: Any) -> Recording:
        """Call it inside `reading`."""
        stored = copy.deepcopy(stored)
        env = count(stored, "env")
        versions = field(stored, "weights_versions", np.ndarray).tolist()
        require(env < plan.num_envs and 0 < len(versions) <= plan.steps, "its env or its length does not fit")
        observations = field(stored, "observations", list)
        shapes = [(len(versions) + 1, 1, *(leaf.space.shape or ())) for leaf in plan.observed_leaves]
        require([array.shape for array in observations] == shapes, "its observations have the wrong shape")
        infos = {key: field(stored, "infos", Mapping).get(key, [None] * shapes[0][0]) for key in plan.info_keys}
        first = GroupState(
            observations=[array[0] for array in observations],
            infos={key: values[:1] for key, values in infos.items()},
            returns=field(stored, "returns", np.ndarray),
            lengths=field(stored, "lengths", np.ndarray),
            generators={},
        )
        recording = cls(plan, range(env, env + 1), first)
        for step, version in enumerate(versions):
            pick = operator.itemgetter(step)
            choice = Choice(list(map(pick, stored["actions"])), map_extras(pick, stored["extras"]), version)
            recording.note_choice(choice, slice(None))
            if step in stored["ends"]:
                final, info = stored["ends"][step]
                recording.note_end(env, nest(plan.observed, iter(final)), info)
            recording.infos.note(env, {key: values[step + 1] for key, values in infos.items()})
            recording._put_observations([array[step + 1] for array in observations])
            recording._take_rewards(stored["rewards"][step])
            recording._terminations[step] = stored["terminations"][step]
            recording._truncations[step] = stored["truncations"][step]
            recording._next_step()
        return recording

    def cut(self, now: GroupState) -> None:
        """Its one env has begun a new episode, and stands at `now`. As after a restart, a made-up step says so."""
        env = self.envs.start
        self.note_choice(*self._choices[-1])
        last = nest(self._plan.observed, (array[self.step, 0] for array in self.observations))
        self.note_end(env, last, {_MADE_UP: True})
        self.infos.note(env, {key: values[0] for key, values in now.infos.items()})
        self._put_observations(now.observations)
        self._truncations[self.step] = True
        self._next_step()


def _added(total: Any, rewards: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, rewards, total)
