"""Buffers for large messages, used again once nothing refers to them."""

from __future__ import annotations

import sys

# Below this range fresh memory is cheap; above it, the pool would hold too much.
_SIZES = range(1 << 17, 1 << 26)
_MAX_BUFFERS = 4


class BufferPool:
    """Fresh memory costs a page fault every 4 KB, which is several times the cost of filling it."""

    def __init__(self) -> None:
        self._buffers: list[bytearray] = []

    def take(self, size: int) -> bytearray:
        """A buffer of `size` bytes that nobody else holds, with any contents."""
        if size not in _SIZES or not hasattr(sys, "getrefcount"):
            return bytearray(size)
        buffers = self._buffers
        alone = [bytearray()]  # shows what the count is for an object that only a list holds
        for place in range(len(buffers)):
            if sys.getrefcount(buffers[place]) == sys.getrefcount(alone[0]):
                buffer = buffers.pop(place)
                del buffer[size:]
                buffer += bytes(size - len(buffer))
                break
        else:
            buffer = bytearray(size)
        buffers[:] = *buffers[1 - _MAX_BUFFERS :], buffer
        return buffer
