"""One group's rollout, wherever its policy runs: `choose` the actions, step the envs, and `take` the results."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from envherd._collector.batch import GroupState, Part
from envherd._collector.policy import Policy
from envherd._vector.buffers.leaves import is_array, leaves, nest
from envherd._vector.buffers.step_buffer import Array, StepBuffer


class Rollout:
    """`step` is how many steps are finished."""

    def __init__(
        self,
        policy: Policy,
        envs: range,
        steps: int,
        state: GroupState,
        both: tuple[spaces.Space[Any], spaces.Space[Any]],
        first: list[Array],
        into: list[Array] | None = None,
    ) -> None:
        """`both` are the observation and the action space, and `first` the observations to begin with.

        `into` is where the observations go, if that is memory which the caller shares.
        """
        self._policy, self._steps, self.step = policy, steps, 0
        self._observed, self._acted = both
        self._leaves, self._flat = leaves(self._observed), (is_array(self._observed), is_array(self._acted))
        self._observations = into or [np.empty((steps + 1, *each.shape), each.dtype) for each in first]
        for array, rows in zip(self._observations, first, strict=True):
            array[0] = rows
        shape, own = (steps, len(envs)), [] if into else self._observations
        flags = np.zeros(shape, bool), np.zeros(shape, bool), np.ones(shape, bool)
        self.part = Part(envs, own, [], {}, np.zeros(shape), *flags, [], {}, state)
        self._finals: list[tuple[int, int, list[Array]]] = []

    def choose(self) -> Any:
        """The actions for the next step: an array with a row for each env, or a list."""
        part, step = self.part, self.step
        if self._flat[0]:
            actions, extras = self._policy.act(self._observations[0][step].copy())
        else:
            actions, extras = self._policy.act(nest(self._observed, (each[step].copy() for each in self._observations)))
        if not step:
            part.actions = [np.empty((self._steps, *each.shape), each.dtype) for each in actions]
            part.extras = {name: np.empty((self._steps, *each.shape), each.dtype) for name, each in extras.items()}
        _store(part.actions, enumerate(actions), step)
        _store(part.extras, extras.items(), step)
        if self._flat[1]:
            return actions[0].copy()  # an env may keep or change it
        return [nest(self._acted, (each[row].copy() for each in actions)) for row in range(len(part.envs))]

    def note_end(self, env: int, observation: Any, restarted: bool) -> None:
        """Before `take`, for each episode that has ended."""
        final = [np.array(leaf.fit(leaf.pick(observation, env), env)) for leaf in self._leaves]
        self._finals.append((self.step, env, final))
        self.part.valid[self.step, env - self.part.envs.start] = not restarted

    def take(self, buffer: StepBuffer, rows: slice) -> Array | None:
        """Returns which episodes have ended, if any has, for `Policy.reset`."""
        part, step = self.part, self.step
        for array, results in zip(self._observations, buffer.observed, strict=False):
            array[step + 1] = results[rows]
        part.rewards[step] = buffer.rewards[rows]
        self.step = step + 1
        if not self._finals or self._finals[-1][0] != step:
            return None
        part.terminations[step], part.truncations[step] = buffer.terminations[rows], buffer.truncations[rows]
        done: Array = part.terminations[step] | part.truncations[step]
        return done

    def finish(self, generators: dict[str, Any]) -> Part:
        """Rewards are added up one by one, so that a return is the same wherever the batches are cut."""
        part, first = self.part, self.part.envs.start
        returns, lengths = part.state.returns.tolist(), part.state.lengths.tolist()
        rewards, counted = part.rewards.T.tolist(), [0] * len(returns)
        for step, env, final in self._finals:
            row = env - first
            total = _added(returns[row], rewards[row][counted[row] : step + 1])
            part.ends.append((step, env, final, total, lengths[row] + step - counted[row] + int(part.valid[step, row])))
            returns[row], lengths[row], counted[row] = 0.0, 0, step + 1
        for row, since in enumerate(counted):
            returns[row], lengths[row] = _added(returns[row], rewards[row][since:]), lengths[row] + self._steps - since
        part.state = GroupState(generators, np.array(returns), np.array(lengths))
        return part


def _store(arrays: Any, values: Iterable[tuple[Any, Array]], step: int) -> None:
    for key, value in values:
        if value.dtype != arrays[key].dtype:  # so that nothing is cut to fit the first step's
            arrays[key] = arrays[key].astype(np.result_type(arrays[key], value))
        arrays[key][step] = value


def _added(total: float, rewards: Iterable[float]) -> float:
    return functools.reduce(operator.add, rewards, total)
