"""The arrays that hold one step's results for many envs."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from envherd._runtime.serialization import pickling
from envherd._vector.buffers.leaves import is_array, leaves, nest

Array = np.ndarray[Any, Any]
_ALIGNMENT = 64


def _columns(
    space: spaces.Space[Any], reward_space: spaces.Box | None, totals_size: int
) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """For each of `StepBuffer.all_arrays`, the shape of one row and the dtype."""
    columns: list[Any] = [((), np.dtype(np.float64)), ((), np.dtype(bool)), ((), np.dtype(bool))]
    # Each dtype is made from its name, because an unpickled one is a copy, and workers compare dtypes by identity.
    columns += [
        (leaf.space.shape or (), np.dtype(np.dtype(leaf.space.dtype).str))
        for leaf in leaves(space)
        if is_array(leaf.space)
    ]
    if reward_space is not None:
        dtype = np.dtype(reward_space.dtype)
        columns += [
            (reward_space.shape, dtype if dtype.kind == "f" else np.dtype(np.float64)),
            ((), np.dtype(np.uint8)),
        ]
    if totals_size:
        columns.append(((totals_size,), np.dtype(np.float64)))
    return columns


def aligned(size: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _bytes(count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return aligned(count * int(np.prod(shape)) * dtype.itemsize)


def _batch(space: spaces.Space[Any], values: Sequence[Any]) -> Any:
    if type(space) is spaces.Text:  # Gymnasium gives the same, after making an empty batch that it does not use
        return tuple(values)
    empty: Any = create_empty_array(space, len(values))
    return concatenate(space, values, empty)


class StepBuffer:
    """Rewards, flags and observations, with a row for each env.

    Attributes:
        arrays: rewards, terminations, truncations, then each array leaf of the space.
        reward_vectors, reward_forms: None unless there is a `reward_space`. Read them with a `RewardReader`.
            Beside a vector, `rewards` holds its checksum.
        totals: None unless there is a `totals_size`. See `worker/totals.py`.
        all_arrays: `arrays`, and then those three if they exist.
        pickles: for each env, the pickled list of its other leaves. These travel in replies.
    """

    def __init__(
        self,
        space: spaces.Space[Any],
        count: int,
        memory: mmap.mmap | None = None,
        offset: int = 0,
        reward_space: spaces.Box | None = None,
        totals_size: int = 0,
    ) -> None:
        self._leaves = [(leaf.space, is_array(leaf.space)) for leaf in leaves(space)]
        self.all_arrays: list[Array] = []
        for shape, dtype in _columns(space, reward_space, totals_size):
            if memory is None:
                self.all_arrays.append(np.zeros((count, *shape), dtype))
            else:
                # `frombuffer` pins the map, so a view that a user keeps outlives `close`.
                flat = np.frombuffer(memory, dtype, count * int(np.prod(shape)), offset)
                self.all_arrays.append(flat.reshape(count, *shape))
                offset += _bytes(count, shape, dtype)
        self.arrays = self.all_arrays[: 3 + sum(fixed for _, fixed in self._leaves)]
        self.reward_vectors = None if reward_space is None else self.all_arrays[len(self.arrays)]
        self.reward_forms = None if reward_space is None else self.all_arrays[len(self.arrays) + 1]
        self.totals = self.all_arrays[-1] if totals_size else None
        self.rewards, self.terminations, self.truncations, *self.observed = self.arrays
        self.pickles: list[bytes | None] = [None] * count
        self.space = space
        self.has_pickles = len(self.observed) < len(self._leaves)
        self._only = self.observed[0] if is_array(space) else None

    @staticmethod
    def size(space: spaces.Space[Any], count: int, reward_space: spaces.Box | None, totals_size: int) -> int:
        """The bytes of memory that a buffer takes."""
        return sum(_bytes(count, *column) for column in _columns(space, reward_space, totals_size))

    def observations(self, copy: bool = True, envs: Sequence[int] | None = None) -> Any:
        """The batch of observations of `envs`, or of all."""
        if self._only is not None and envs is None:
            return self._only.copy() if copy else self._only
        if envs is not None:
            arrays = (array.take(envs, axis=0) for array in self.observed)
        else:
            arrays = (array.copy() if copy else array for array in self.observed)
        pickles = self.pickles if envs is None else [self.pickles[env] for env in envs]
        others = zip(*map(self._others, pickles), strict=True) if self.has_pickles else iter(())
        batches = (next(arrays) if fixed else _batch(space, next(others)) for space, fixed in self._leaves)
        return nest(self.space, batches)

    def _others(self, data: bytes | None) -> list[Any]:
        others: list[Any] = pickling.loads(data) if data else [None] * (len(self._leaves) - len(self.observed))
        return others

    def observation(self, env: int) -> Any:
        """A copy of one env's observation."""
        arrays = (array[env].copy() for array in self.observed)
        others = iter(self._others(self.pickles[env]))
        return nest(self.space, (next(arrays if fixed else others) for _, fixed in self._leaves))

    def copy_rows(self, source: StepBuffer, envs: Sequence[int]) -> None:
        """Take these envs' rows from another buffer."""
        for env in envs:
            for ours, theirs in zip(self.all_arrays, source.all_arrays, strict=True):
                ours[env] = theirs[env]
            self.pickles[env] = source.pickles[env]
