"""Pickles large values without keeping the event loop from running.

A helper thread alone would not do. The pickler holds the GIL until it returns, unless it calls Python code. So it is
given files that are written in Python, and that never copy more than a piece at a time.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization import pickling

# A piece fits a worker's ring, and takes a millisecond at most to unpickle.
PIECE = 1 << 16
_MAX_PARTS = 500


def is_small(value: object) -> bool:
    """Whether a value is certainly quick to pickle. The answer chooses only the thread that does it."""
    parts = [value]
    size = 0
    for part in parts:  # it grows meanwhile
        inside: Any = ()
        if isinstance(part, str | bytes):
            size += len(part)
        elif isinstance(part, tuple | list | dict):
            if len(parts) + len(part) > _MAX_PARTS:
                return False
            inside = (*part, *part.values()) if isinstance(part, dict) else part
        elif type(part) in pickling.ATOMS:
            continue
        elif isinstance(part, np.ndarray | np.generic) and not part.dtype.hasobject:
            size += part.nbytes
        elif dataclasses.is_dataclass(type(part)):
            inside = [[getattr(part, field.name, None) for field in dataclasses.fields(part)]]  # type: ignore[arg-type]
        else:
            return False
        parts += inside
    return size <= PIECE


class _Writer:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        for start in range(0, len(view), PIECE):
            self.pieces.append(bytes(view[start : start + PIECE]))


def _join(pieces: list[bytes]) -> bytes:
    """CPython lets go of the GIL while it joins many `bytes`. Each is then freed by itself."""
    joined = b"".join(pieces)
    while pieces:
        pieces.pop()
    return joined


def dumps(value: object, what: str, prefix: bytes) -> bytes:
    """`prefix + pickling.dumps(value, what)`."""
    writer = _Writer()
    writer.write(prefix)
    pickling.dump(value, writer, what)
    return _join(writer.pieces)


class _Reader(io.RawIOBase):
    """Frees each piece once it has been read."""

    def __init__(self, pieces: deque[Payload]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def _take(self, size: int) -> Iterable[memoryview]:
        while size and (self._rest or self._pieces):
            rest = self._rest or memoryview(self._pieces.popleft())
            taken = rest[:size]
            self._rest = rest[size:]
            size -= len(taken)
            yield taken

    def read(self, size: int = -1, /) -> bytes:
        return _join([bytes(view) for view in self._take(size)])

    def readinto(self, buffer: Any, /) -> int:
        target = memoryview(buffer)
        filled = 0
        for view in self._take(len(target)):
            target[filled : filled + len(view)] = view
            filled += len(view)
        return filled


def loads(pieces: deque[Payload]) -> Any:
    """Unpickle the concatenation of `pieces`, and empty it."""
    return pickle.load(_Reader(pieces))
