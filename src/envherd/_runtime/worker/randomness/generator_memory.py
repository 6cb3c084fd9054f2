"""Where the global generators of `random` and NumPy keep their states, so that these can be copied as raw memory.

Through the public getters and setters, to swap both states takes 130 microseconds. A copy takes less than one.
Neither library promises its layout. So each view is found on a generator of our own, inside the bounds of the object,
and is used only if copying it does exactly what the public setter does.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
import sys
from typing import Any, NamedTuple

import numpy as np

# A Mersenne Twister: 624 words and a position. CPython puts the position first, and NumPy last.
TWISTER_BYTES = 625 * 4
# A RandomState makes Gaussians in pairs. It keeps a flag, then padding, and then the second of the pair.
_GAUSSIAN = struct.Struct("i4xd")
GAUSSIAN_BYTES = _GAUSSIAN.size
_MARKER = 0.123456789


class Views(NamedTuple):
    """Writable bytes of the generators. `twister` owns the memory of `numpy`."""

    python: memoryview
    numpy: memoryview
    gaussian: memoryview
    twister: Any


def _bytes_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def _body(value: object, kind: type) -> memoryview:
    """The fields that `kind` gives an object, after the header."""
    return _bytes_at(id(value), kind.__basicsize__)[object.__basicsize__ :]


def _python_view(generator: random.Random) -> memoryview:
    return _body(generator, random.Random.__mro__[1])[:TWISTER_BYTES]


def _numpy_view(twister: Any) -> memoryview:
    return _bytes_at(twister.ctypes.state_address, TWISTER_BYTES)


def _gaussian_view(generator: np.random.RandomState, offset: int) -> memoryview:
    """Only the cache: the rest of the body holds pointers."""
    return _body(generator, np.random.RandomState)[offset : offset + _GAUSSIAN.size]


def _python_copies_exactly() -> bool:
    source = random.Random(1)
    source.random()
    *words, position = source.getstate()[1]
    if _python_view(source) != struct.pack("i624I", position, *words):
        return False
    target = random.Random(2)
    _python_view(target)[:] = _python_view(source)
    return target.getstate() == source.getstate()


def _gaussian_offset() -> int | None:
    """Where a RandomState has its cache, if NumPy's state copies exactly."""
    twisters = np.random.MT19937(1), np.random.MT19937(2)
    source, target = map(np.random.RandomState, twisters)
    source.random()
    state: Any = {**source.get_state(legacy=False), "has_gauss": 1, "gauss": _MARKER}
    source.set_state(state)
    offset = _body(source, np.random.RandomState).tobytes().find(struct.pack("d", _MARKER)) - 8
    if offset < 0 or _GAUSSIAN.unpack(_gaussian_view(source, offset)) != (1, _MARKER):
        return None
    if _numpy_view(twisters[0]) != struct.pack("624Ii", *state["state"]["key"], state["state"]["pos"]):
        return None
    _numpy_view(twisters[1])[:] = _numpy_view(twisters[0])
    _gaussian_view(target, offset)[:] = _gaussian_view(source, offset)
    return offset if np.array_equal(target.normal(size=700), source.normal(size=700)) else None


@functools.cache
def checked_offset() -> int | None:
    """Where a RandomState has its cache, if both libraries' states copy exactly. It holds in a forked process too."""
    # The cache's flag is read by its first byte.
    if sys.byteorder != "little" or sys.implementation.name != "cpython":
        return None
    return _gaussian_offset() if _python_copies_exactly() else None


@functools.cache
def views() -> Views | None:
    """Those of this process's global generators, or None if the public getters must be used."""
    python = getattr(random.getstate, "__self__", None)
    numpy = getattr(np.random.get_state, "__self__", None)
    twister = getattr(numpy, "_bit_generator", None)
    offset = checked_offset()
    if offset is None or type(python) is not random.Random:
        return None
    if type(numpy) is not np.random.RandomState or type(twister) is not np.random.MT19937:
        return None
    return Views(_python_view(python), _numpy_view(twister), _gaussian_view(numpy, offset), twister)
