"""Large buffers and arrays, used again once nothing refers to them.

Fresh memory costs a page fault every 4 KB, which is several times the cost of filling it.
"""

from __future__ import annotations

import sys
import threading
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

# Below this fresh memory is cheap.
_SMALLEST = 1 << 17
# A channel's pool would hold too much of larger messages.
_LARGEST_MESSAGE = 1 << 26
_MAX_BUFFERS = 4
# One that the program still holds, one that it is about to be given, and one that is being filled.
_MAX_ARRAYS = 3


def _pop_unused(pooled: list[T]) -> T | None:
    """One that only this list refers to. A view of it, or a tensor on its memory, refers to it too."""
    alone = [object()]  # shows what the count is for such an object
    for place in range(len(pooled)) if hasattr(sys, "getrefcount") else ():
        if sys.getrefcount(pooled[place]) == sys.getrefcount(alone[0]):
            return pooled.pop(place)
    return None


class BufferPool:
    """For messages."""

    def __init__(self) -> None:
        self._buffers: list[bytearray] = []

    def take(self, size: int) -> bytearray:
        """A buffer of `size` bytes that nobody else holds, with any contents."""
        if not _SMALLEST <= size < _LARGEST_MESSAGE:
            return bytearray(size)
        buffer = _pop_unused(self._buffers)
        if buffer is None:
            buffer = bytearray(size)
        else:
            del buffer[size:]
            buffer += bytes(size - len(buffer))
        self._buffers[:] = *self._buffers[1 - _MAX_BUFFERS :], buffer
        return buffer


class ArrayPool:
    """For arrays of one dtype. Any thread may use it."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype
        self._arrays: list[NDArray[Any]] = []
        self._lock = threading.Lock()

    def take(self, shape: tuple[int, ...]) -> NDArray[Any]:
        """An array that nobody else holds, with any contents."""
        with self._lock:
            array = _pop_unused(self._arrays)
            if array is None or array.shape != shape or not array.flags.writeable:
                array = np.empty(shape, self._dtype)
            if array.nbytes >= _SMALLEST:
                self._arrays[:] = *self._arrays[1 - _MAX_ARRAYS :], array
            return array
