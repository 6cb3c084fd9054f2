"""The checksums that earlier releases stored in their states. They are of plain attributes, and must not change."""

from __future__ import annotations

import contextlib
import enum
import zlib
from collections import deque
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from envherd._vector.worker.layers import attribute

_QUICK_BUDGET = 64
_THOROUGH_BUDGET = 250_000
_MAX_DEPTH = 8


class _NotPlain(Exception):
    pass


class _Checksum:
    """Of a value with more entries than the budget, only the size counts."""

    def __init__(self, budget: float, layers: Collection[int]) -> None:
        self._budget = budget
        self._layers = layers

    def _affords(self, entries: float) -> bool:
        if entries > self._budget:
            return False
        self._budget -= entries
        return True

    def of(self, value: Any, depth: int = 0) -> int:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, int | float | complex | enum.Enum | None):
            return zlib.crc32(repr(value).encode())
        if isinstance(value, str | bytes | bytearray):
            data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            return zlib.crc32(data) if self._affords(len(value) / 64) else len(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            shape = zlib.crc32(repr(value.shape).encode())
            return zlib.crc32(value.tobytes(), shape) if self._affords(value.size / 64) else shape
        if depth == _MAX_DEPTH or id(value) in self._layers:
            raise _NotPlain
        kind: Any = type(value)
        if isinstance(value, SimpleNamespace) or kind.__new__ is object.__new__:
            value = attribute(value, "__dict__")
        if not isinstance(value, list | tuple | deque | dict | set | frozenset):
            raise _NotPlain
        if not self._affords(len(value)):
            return len(value)
        if isinstance(value, set | frozenset):
            parts = sorted(_Checksum(_QUICK_BUDGET, self._layers).of(entry, depth + 1) for entry in value)
        elif isinstance(value, dict):
            parts = sorted(zlib.crc32(b"%d" % self.of(key, depth + 1), self.of(value[key], depth + 1)) for key in value)
        else:
            parts = [self.of(entry, depth + 1) for entry in value]
        return zlib.crc32(repr(parts).encode())


def differing(
    values: Mapping[str, Any], stored: Mapping[str, int], thorough: bool, layers: Collection[int]
) -> list[str]:
    """The names whose values do not have the stored checksums. `layers` are the ids of the env and its wrappers."""
    found = []
    for name, checksum in stored.items():
        with contextlib.suppress(_NotPlain):
            if _Checksum(_THOROUGH_BUDGET if thorough else _QUICK_BUDGET, layers).of(values.get(name)) != checksum:
                found.append(name)
    return found
