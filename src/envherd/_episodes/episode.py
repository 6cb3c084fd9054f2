"""The loop that plays one episode and sums its rewards, for `Evaluator` and `evaluate_policy`.

It also decides whether a failure is the policy's or the env's, because only the env's is worth a restart.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from envherd._env.results import THE_ENV, checked_number, checked_step
from envherd._runtime.diagnostics import actions
from envherd._runtime.serialization.arrays import with_numpy

# Actions of these types need no conversion.
_PLAIN_ACTIONS = frozenset({int, float, bool, np.int64, np.int32, np.float32, np.float64, np.ndarray})


class WrongAction(Exception):
    """Its text is worded to follow the name of the policy. Its cause is the env's own exception, if there is one."""


class NanReturn(Exception):
    """Its text is worded to follow "the return"."""


def as_float(reward: Any) -> float:
    if isinstance(reward, float):
        return float(reward)
    if not isinstance(reward, np.ndarray):  # NumPy deprecates `float` of an array of one
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(reward)
    return float(checked_number(reward, f"{THE_ENV}'s reward"))


def _as_numpy_action(action: Any) -> Any:
    converted = with_numpy(action)
    if converted is not action and isinstance(converted, np.ndarray):
        # An env may use a Discrete action as a key, and may write to an array.
        return converted.copy() if converted.ndim else converted[()]
    return converted


class EpisodeLoop:
    """An episode that has been reset. `play` takes it further.

    Attributes:
        observation, info: the last that the env gave.
        steps: how many have been begun, so after an exception the number of the one that failed.
        total: the sum of what `score` made of the rewards.
        accepted: the last action that the env took.
        policy_raised: the exception that left `play` was the policy's own.
    """

    def __init__(
        self,
        env: Any,
        first: tuple[Any, Any],
        max_steps: int | None,
        score: Callable[[Any], float] = as_float,
        to_numpy: bool = False,
    ) -> None:
        """`first` is the result of the reset. `to_numpy` converts actions that are torch's or JAX's arrays."""
        self.observation, self.info = first
        self.steps = 0
        self.total = 0.0
        self.accepted: Any = None
        self.policy_raised = False
        self._env = env
        self._max_steps = max_steps or sys.maxsize
        self._score = score
        self._to_numpy = to_numpy
        self._space: Any = getattr(env, "action_space", None)
        self._bounds: tuple[int, int] | None = None
        if type(self._space) is spaces.Discrete:
            self._bounds = int(self._space.start), int(self._space.start + self._space.n)

    def play(self, policy: Callable[[Any], Any], steps: int, check_all: bool = False) -> bool:
        """Take at most so many steps, and return whether the episode is over.

        The episode's first action is checked in full. Later ones get only a check that costs next to nothing, unless
        `check_all` is set, or the env fails on them.
        """
        step = self._env.step
        score = self._score
        bounds = self._bounds
        for number in range(self.steps + 1, min(self.steps + steps, self._max_steps) + 1):
            self.steps = number
            seen = self.observation
            try:
                action = policy(seen)
                if type(action) not in _PLAIN_ACTIONS and self._to_numpy:
                    action = _as_numpy_action(action)
            except Exception:
                self.policy_raised = True
                raise
            try:
                doubtful = check_all or number == 1 or (bounds is not None and not bounds[0] <= action < bounds[1])
            except Exception:  # it is no number
                doubtful = True
            if doubtful:
                self._check(action, seen)
            try:
                result = step(action)
            except Exception as error:
                refused = isinstance(error, actions.REFUSALS) and not actions.same_form(action, self.accepted)
                self._blame_action(action, seen, error, refused)
                raise
            self.accepted = action
            try:
                try:
                    self.observation, reward, terminated, truncated, self.info = result
                    is_over = bool(terminated or truncated)
                except (TypeError, ValueError, RuntimeError):
                    self.observation, reward, terminated, truncated, self.info = checked_step(result)
                    is_over = bool(terminated or truncated)
                total = self.total = self.total + score(reward)
            except Exception as error:  # an action of the wrong shape can give a reward of that shape
                self._blame_action(action, seen, error, refused=False)
                raise
            if total != total:
                raise self._nan_return(action, seen, reward)
            if is_over:
                return True
        return self.steps == self._max_steps

    def _check(self, action: Any, seen: Any) -> None:
        complaint = actions.complaint(action, self._space)
        if complaint is None:
            return
        if actions.has_nan(seen):
            raise ValueError(f"the observation after {self.steps - 1} steps holds NaN, so the policy had no action")
        raise WrongAction(complaint)

    def _blame_action(self, action: Any, seen: Any, error: Exception, refused: bool) -> None:
        """Raises WrongAction if the action explains the env's `error`."""
        if not actions.has_nan(seen) and (complaint := actions.complaint(action, self._space, refused)):
            raise WrongAction(complaint) from error

    def _nan_return(self, action: Any, seen: Any, reward: Any) -> NanReturn:
        complaint = None if actions.has_nan(seen) else actions.complaint(action, self._space)
        why = f"Its policy {complaint}." if complaint else "Look for an overflow in the env, or clip the actions."
        return NanReturn(f"is NaN: step {self.steps} gave the reward {reward}. {why}")
