"""Rewards with an entry for each objective, as MO-Gymnasium's envs give.

A `reward_space` makes room for vectors, but cannot say that they will come: a wrapper such as `LinearReward` turns
them into numbers and leaves the space as it is. So workers note the form of each reward, and the caller goes by that.
"""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from envherd._runtime.serialization.arrays import as_numpy
from envherd._vector.buffers.step_buffer import Array, StepBuffer

# The values of `StepBuffer.reward_forms`. A row has NO_FORM after a reset, and when a restart has cut its episode.
NO_FORM = 0
NUMBER = 1
VECTOR = 2


class _NoReward(float):
    """A zero that did not come from the env, and so says nothing about the form of its rewards."""


NO_REWARD = _NoReward()


class RewardWriter:
    """A worker's side: takes `writer[row] = reward`, for a buffer that has room for vectors."""

    def __init__(self, buffer: StepBuffer, first_env: int) -> None:
        assert buffer.reward_vectors is not None and buffer.reward_forms is not None
        self._numbers = buffer.rewards
        self._vectors = buffer.reward_vectors
        self._forms = buffer.reward_forms
        self._first_env = first_env

    def __setitem__(self, row: int, reward: Any) -> None:
        if reward is NO_REWARD:
            self._numbers[row] = 0
            self._vectors[row] = 0
            self._forms[row] = NO_FORM
            return
        array = np.asarray(as_numpy(reward))
        shape = self._vectors.shape[1:]
        if array.dtype.kind not in "biuf" or (array.shape != shape and array.size != 1):
            raise ValueError(
                f"env {self._first_env + row}'s reward must be numbers of shape {shape}, as its reward_space says, "
                f"got {repr(reward)[:200]}"
            )
        if array.shape == shape:
            self._vectors[row] = array
            self._numbers[row] = zlib.crc32(self._vectors[row].tobytes())  # by which a replay checks it
            self._forms[row] = VECTOR
        else:
            self._numbers[row] = array.item()
            self._forms[row] = NUMBER


class RewardReader:
    """Chooses between a buffer's numbers and its vectors. The first reward that an env gives settles it for all."""

    def __init__(self) -> None:
        self._form = NO_FORM

    def read(self, buffer: StepBuffer, rows: Any = slice(None)) -> Array:
        """A copy of the rewards in `rows`."""
        if buffer.reward_vectors is None or buffer.reward_forms is None:
            return np.array(buffer.rewards[rows])
        forms = buffer.reward_forms[rows].tolist()
        self._form = self._form or next(filter(None, forms), NO_FORM)
        other = NUMBER if self._form == VECTOR else VECTOR
        if other in forms:
            env = np.arange(len(buffer.rewards))[rows][forms.index(other)]
            names = {NUMBER: "one number", VECTOR: f"a vector of shape {buffer.reward_vectors.shape[1:]}"}
            raise ValueError(
                f"env {env} gave {names[other]} as its reward, where an earlier reward was {names[self._form]}. "
                "Every step of every env must give the same shape."
            )
        return np.array((buffer.rewards if self._form == NUMBER else buffer.reward_vectors)[rows])


class AgentRewards(Box):
    """A `reward_space` with an entry for each agent. Its rewards stay vectors even if there is only one agent."""


def vector_space(declared: Any) -> Box | None:
    """An env's `reward_space`, unless it describes just a number."""
    is_vector = isinstance(declared, AgentRewards) or (isinstance(declared, Box) and declared.low.size > 1)
    return declared if is_vector else None
