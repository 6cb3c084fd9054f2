"""A batch of actions in shared memory, so that a lockstep step needs no request.

Each leaf of the space has room for the widest dtype, because envs get their actions uncast. One array is signalled with
its dtype. Any other batch is signalled as parts, and a header then has a byte for each leaf.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy import ndarray

from envherd._vector.buffers.leaves import is_array, leaves
from envherd._vector.buffers.step_buffer import Array, aligned

ACTION_DTYPES = [np.dtype(code) for code in "?bBhHiIlLqQefd"]
_WIDEST = 8
_CODES = {dtype: code for code, dtype in reversed(list(enumerate(ACTION_DTYPES)))}
_SCALARS = frozenset(dtype.type for dtype in _CODES)
# Added to a leaf's byte: the envs are to get Python's numbers, as they were given.
_PYTHONS = 128
_PYTHON_TYPES = {int: np.dtype(np.int64), float: np.dtype(np.float64), bool: np.dtype(bool)}


def _shapes(space: spaces.Space[Any], num_envs: int) -> list[tuple[int, ...]]:
    """Of each leaf's batch. Empty, unless every leaf is an array."""
    found = leaves(space)
    if not all(is_array(leaf.space) for leaf in found):
        return []
    return [(num_envs, *(leaf.space.shape or ())) for leaf in found]


def size(space: spaces.Space[Any], num_envs: int) -> int:
    shapes = _shapes(space, num_envs)
    return aligned(len(shapes)) + sum(aligned(_WIDEST * math.prod(shape)) for shape in shapes)


class ActionBuffer:
    """Either side's view.

    Attributes:
        rooms: for each leaf, its room as each of ACTION_DTYPES.
        whole: those of a space that is one array; otherwise none.
    """

    def __init__(self, space: spaces.Space[Any], num_envs: int, memory: mmap.mmap, offset: int) -> None:
        self._is_array = is_array(space)
        self._shapes = _shapes(space, num_envs)
        if self._shapes and not self._is_array:
            # Envs get a Dict's keys in the order of its batched space, which Gymnasium may have sorted.
            space = batch_space(space, 1)
            self._shapes = [(num_envs, *(leaf.space.shape or ())[1:]) for leaf in leaves(space)]
        self._space = space
        self._header = memoryview(memory)[offset : offset + len(self._shapes)]
        offset += aligned(len(self._shapes))
        self.rooms: list[list[Array]] = []
        for shape in self._shapes:
            count = math.prod(shape)
            self.rooms.append([np.frombuffer(memory, dtype, count, offset).reshape(shape) for dtype in ACTION_DTYPES])
            offset += aligned(_WIDEST * count)
        self.whole = self.rooms[0] if self._is_array else []

    def write_parts(self, batch: Any, nested: bool) -> bool:
        """In the caller. False unless the envs would get just what they get from a request.

        With `nested`, a batch for a Dict or a Tuple is a dict or a tuple of batches, as in Gymnasium.
        """
        parts = [batch] if self._is_array else []
        if not (self._is_array or (nested and self._shapes and _take_apart(self._space, batch, parts))):
            return False
        for place, part in enumerate(parts):
            flag = 0
            if type(part) is list:
                flag = _PYTHONS if part and type(part[0]) in _PYTHON_TYPES else 0
                part = _stacked(part)
            if type(part) is not ndarray or part.shape != self._shapes[place] or part.dtype not in _CODES:
                return False
            code = _CODES[part.dtype]
            self.rooms[place][code][...] = part
            self._header[place] = code | flag
        return True

    def whole_readers(self, envs: range) -> list[Callable[[], Any]]:
        """In a worker: for each of `whole`, a function that gives these envs' actions."""
        rows = [room[envs.start : envs.stop] for room in self.whole]
        # An env may keep or change an array that it is given. A number is a copy already.
        return [each.copy if each.ndim > 1 else each.__iter__ for each in rows]

    def reader(self, envs: range) -> Callable[[], Sequence[Any]]:
        """In a worker: a function that gives these envs' actions, after `write_parts`."""
        own = [[room[envs.start : envs.stop] for room in rooms] for rooms in self.rooms]

        def read() -> Sequence[Any]:
            # Copies, for an env may keep or change an array that it is given.
            parts = (
                rooms[code - _PYTHONS].tolist() if code >= _PYTHONS else rooms[code].copy()
                for rooms, code in zip(own, self._header, strict=False)
            )
            return _put_together(self._space, parts)

        return read


def _stacked(values: list[Any]) -> Array | None:
    """An array whose rows are just like `values`, if there is one."""
    kinds = set(map(type, values))
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if kind is ndarray:
        forms = {(value.dtype, value.shape) for value in values}
        return np.array(values) if len(forms) == 1 and values[0].ndim else None
    try:
        return np.array(values, _PYTHON_TYPES.get(kind, kind)) if kind in _PYTHON_TYPES or kind in _SCALARS else None
    except OverflowError:
        return None


def _take_apart(space: spaces.Space[Any], batch: Any, parts: list[Any]) -> bool:
    """Add the arrays of a batch that is nested as the space is."""
    if isinstance(space, spaces.Dict):
        fits = isinstance(batch, dict) and batch.keys() == space.spaces.keys()
        return fits and all(_take_apart(part, batch[key], parts) for key, part in space.spaces.items())
    if isinstance(space, spaces.Tuple):
        fits = type(batch) is tuple and len(batch) == len(space.spaces)
        return fits and all(_take_apart(*pair, parts) for pair in zip(space.spaces, batch, strict=False))
    parts.append(batch)
    return type(batch) is ndarray


def _put_together(space: spaces.Space[Any], parts: Any) -> Sequence[Any]:
    """One action an env, from a batch for each leaf."""
    if isinstance(space, spaces.Dict):
        columns = [_put_together(part, parts) for part in space.spaces.values()]
        return [dict(zip(space.spaces, row, strict=False)) for row in zip(*columns, strict=False)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*[_put_together(part, parts) for part in space.spaces], strict=False))
    return next(parts)  # type: ignore[no-any-return]
