"""Copies into the step buffer what a wrapper such as `Monitor` has counted of each episode so far.

From there, the next process reports an episode that a restart has cut. The caller could not count these itself: a
wrapper further out may skip frames, change rewards, or end an episode at each lost life.

A row holds the length, whether the return is a vector, and then the return.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from envherd._vector.buffers.step_buffer import Array, StepBuffer
from envherd._vector.worker import wrappers
from envherd._vector.worker.slot import EnvSlot

_LENGTH = 0
_IS_VECTOR = 1
_RETURN = 2


def row_size(reward_shape: tuple[int, ...]) -> int:
    return _RETURN + int(np.prod(reward_shape))


def read_totals(buffer: StepBuffer, env: int) -> tuple[Any, int] | None:
    """An episode's return and length, if it has had a step."""
    if buffer.totals is None or not (row := buffer.totals[env])[_LENGTH]:
        return None
    if row[_IS_VECTOR] and buffer.reward_vectors is not None:
        return row[_RETURN:].reshape(buffer.reward_vectors.shape[1:]).copy(), int(row[_LENGTH])
    return float(row[_RETURN]), int(row[_LENGTH])


class TotalsWriter:
    """For a run of envs, of which `first_env` has the first row of the buffers."""

    def __init__(self, slots: Sequence[EnvSlot], first_env: int) -> None:
        self._envs = {slot.index: slot.env for slot in slots}
        self._first_env = first_env
        self._counters = {index: wrappers.counter(env) for index, env in self._envs.items()}
        self._lengths = dict.fromkeys(self._envs, 0)

    def write(self, buffer: StepBuffer, envs: Sequence[int]) -> None:
        totals = buffer.totals
        assert totals is not None
        for env in envs:
            total, length = self._counters[env]()
            if length <= self._lengths[env]:  # there has been a reset, which may replace the wrapper that counts
                self._counters[env] = wrappers.counter(self._envs[env])
                total, length = self._counters[env]()
            self._lengths[env] = length
            row = env - self._first_env
            if isinstance(total, float) and totals.shape[1] == _RETURN + 1:
                totals[row, _LENGTH] = length
                totals[row, _RETURN] = total
            else:
                _write_any(totals[row], total, length)


def _write_any(row: Array, total: Any, length: int) -> None:
    """A vector, or a number of another type. A vector that no `reward_space` declares has no room, and no report."""
    values = np.ravel(total.tolist() if hasattr(total, "tolist") else total)
    fits = values.size in (1, len(row) - _RETURN)
    row[_LENGTH] = length * fits
    row[_IS_VECTOR] = values.size > 1
    row[_RETURN:] = values if fits else 0
