"""Values as bytes, without pickle: any two versions of NumPy can exchange them, and reading them runs no code.

A value is a letter for its type and then its content. Nothing is made larger than the bytes that describe it, and
the reader trusts none of them.
"""

from __future__ import annotations

import collections
import math
import mmap
import re
import struct
from typing import Any, Callable

from envherd._external.far.frames import MAX_BYTES, Damaged
from envherd._external.far.spaces import build_space, describe_space

np: Any
try:
    import numpy as np
except ImportError:
    np = None

MAX_DEPTH = 64
# An array of so many bytes goes through shared memory, if there is room.
LARGE = 1 << 13
_ALIGNMENT = 64
_MAX_LAYOUTS = 1024

_SIZED = struct.Struct("<cI")
_INTEGER = struct.Struct("<cq")
_FLOAT = struct.Struct("<cd")
_COMPLEX = struct.Struct("<cdd")
_SIMPLE_DTYPE = re.compile(r"[<>|][biufcSUVmM]\d+(\[\w+\])?")
SEQUENCES: dict[type, bytes] = {tuple: b"(", list: b"[", set: b"<", frozenset: b">"}
MAPPINGS: dict[type, bytes] = {dict: b"{", collections.OrderedDict: b"}"}
_CONTAINER_OF = {letter[0]: kind for kind, letter in {**SEQUENCES, **MAPPINGS}.items()}
_CONSTANTS = {ord("N"): None, ord("T"): True, ord("F"): False}


class Unsendable(Exception):
    """A value has no form here. The text is worded to follow its name."""


def type_name(value: object) -> str:
    kind = type(value)
    return (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )


def _describe_dtype(dtype: Any) -> Any:
    if dtype.subdtype is not None:
        return _describe_dtype(dtype.subdtype[0]), dtype.subdtype[1]
    if dtype.names is not None:
        fields = [(name, _describe_dtype(dtype.fields[name][0]), dtype.fields[name][1]) for name in dtype.names]
        return [dtype.itemsize, fields]
    if not _SIMPLE_DTYPE.fullmatch(dtype.str):
        raise Unsendable(f"is an array of {dtype}")
    return dtype.str


def _build_dtype(described: Any) -> Any:
    """It never holds objects, whose addresses the sender could choose."""
    if type(described) is tuple:
        return np.dtype((_build_dtype(described[0]), tuple(map(int, described[1]))))
    if type(described) is list:
        size, fields = described
        names, formats, offsets = ([field[place] for field in fields] for place in range(3))
        formats = list(map(_build_dtype, formats))
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if not _SIMPLE_DTYPE.fullmatch(described):
        raise ValueError(f"{described!r:.60} is no dtype")
    return np.dtype(described)


class Encoder:
    """Writes values.

    Attributes:
        memory: where large arrays go. Each message overwrites the last one's.
        wanted: the bytes of it that the last message could have used.
    """

    def __init__(self) -> None:
        self.memory: mmap.mmap | None = None
        self.wanted = 0
        self._layouts: dict[tuple[Any, Any], bytes] = {}

    def encode(self, value: Any) -> bytes:
        parts: list[bytes] = []
        self.wanted = 0
        self._put((value,), parts.append, MAX_DEPTH)
        body = b"".join(parts)
        _check_size(len(body))
        return body

    def _put(self, values: Any, add: Callable[[bytes], None], depth: int) -> None:
        """It takes several values, and has the commonest types first, because a call costs as much as a value."""
        if depth < 0:
            raise Unsendable(f"is nested more than {MAX_DEPTH} deep, or holds itself")
        for value in values:
            kind = type(value)
            if kind is bool:
                add(b"T" if value else b"F")
            elif kind is float:
                add(_FLOAT.pack(b"f", value))
            elif kind is str:
                data = value.encode("utf-8", "surrogatepass")
                add(_SIZED.pack(b"s", len(data)) + data)
            elif kind is int and -(2**63) <= value < 2**63:
                add(_INTEGER.pack(b"i", value))
            elif kind in SEQUENCES:
                add(_SIZED.pack(SEQUENCES[kind], len(value)))
                self._put(value, add, depth - 1)
            elif kind in MAPPINGS:
                add(_SIZED.pack(MAPPINGS[kind], 2 * len(value)))
                if value:
                    self._put((*value, *value.values()), add, depth - 1)
            elif value is None:
                add(b"N")
            elif np is not None and kind is np.ndarray:
                self._put_array(value, add, depth)
            elif np is not None and isinstance(value, np.generic):
                add(b"g" + self._layout(value.dtype, ()) + value.tobytes()[: value.dtype.itemsize])
            else:
                self._put_rare(value, add, depth)

    def _put_rare(self, value: Any, add: Callable[[bytes], None], depth: int) -> None:
        kind = type(value)
        if kind is bytes or kind is bytearray:
            _check_size(len(value))
            add(_SIZED.pack(b"b" if kind is bytes else b"B", len(value)) + value)
        elif kind is int:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            add(_SIZED.pack(b"I", len(data)) + data)
        elif kind is complex:
            add(_COMPLEX.pack(b"c", value.real, value.imag))
        elif kind is collections.deque:
            add(b"q")
            self._put([(list(value), value.maxlen)], add, depth - 1)
        elif (space := describe_space(value)) is not None:
            add(b"S")
            self._put([space], add, depth - 1)
        else:
            raise Unsendable(f"is of type {type_name(value)}")

    def _layout(self, dtype: Any, shape: tuple[int, ...]) -> bytes:
        layout = self._layouts.get((dtype, shape))
        if layout is None:
            if len(self._layouts) > _MAX_LAYOUTS:
                self._layouts.clear()
            data = Encoder().encode((_describe_dtype(dtype), shape))
            layout = self._layouts[dtype, shape] = len(data).to_bytes(4, "little") + data
        return layout

    def _put_array(self, array: Any, add: Callable[[bytes], None], depth: int) -> None:
        if array.dtype.kind == "O":
            add(b"O")
            self._put([(array.shape, list(array.flat))], add, depth - 1)
            return
        layout = self._layout(array.dtype, array.shape)
        size = array.nbytes
        if size >= LARGE:
            offset = self.wanted
            self.wanted += size + -size % _ALIGNMENT
            _check_size(self.wanted)
            if self.memory is not None and self.wanted <= len(self.memory):
                np.ndarray(array.shape, array.dtype, self.memory, offset)[...] = array
                add(b"A" + layout + offset.to_bytes(4, "little"))
                return
        add(b"a" + layout)
        add(array.tobytes())


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Unsendable(f"has {size:,} bytes, where the limit is {MAX_BYTES:,}")


class Decoder:
    """Reads values. `memory` and `wanted` are as an `Encoder`'s."""

    def __init__(self, spaces: Callable[[], Any]) -> None:
        """`spaces` gives the module whose spaces it makes."""
        self.memory: mmap.mmap | None = None
        self.wanted = 0
        self._spaces = spaces
        self._layouts: dict[bytes, tuple[Any, tuple[int, ...], int]] = {}

    def decode(self, data: bytes) -> Any:
        """Raises Damaged, and nothing else."""
        self.wanted = 0
        try:
            (value,), end = self._take(data, 0, 1, MAX_DEPTH)
        except Damaged:
            raise
        except Exception as error:
            raise Damaged(f"cannot be read ({type(error).__name__}: {error!s:.300})") from None
        if end != len(data):
            raise Damaged("is not as long as its content")
        return value

    def _take(self, data: bytes, at: int, count: int, depth: int) -> tuple[list[Any], int]:
        """So many values, and where they end. A text that is cut short leaves `at` beyond the data, which shows."""
        if depth < 0:
            raise Damaged(f"is nested more than {MAX_DEPTH} deep")
        values: list[Any] = []
        value: Any
        for _ in range(count):
            letter = data[at]
            if letter in _CONSTANTS:
                value = _CONSTANTS[letter]
                at += 1
            elif letter in _CONTAINER_OF:
                kind = _CONTAINER_OF[letter]
                length = _SIZED.unpack_from(data, at)[1]
                at += 5
                if length:
                    parts, at = self._take(data, at, length, depth - 1)
                    value = kind(zip(parts, parts[length // 2 :])) if kind in MAPPINGS else kind(parts)
                else:
                    value = kind()
            elif letter == 102:  # f
                value = _FLOAT.unpack_from(data, at)[1]
                at += 9
            elif letter == 105:  # i
                value = _INTEGER.unpack_from(data, at)[1]
                at += 9
            elif letter == 115:  # s
                start = at + 5
                at = start + _SIZED.unpack_from(data, at)[1]
                value = data[start:at].decode("utf-8", "surrogatepass")
            elif letter in b"agA":
                value, at = self._take_array(data, at)
            else:
                value, at = self._take_rare(data, at, depth)
            values.append(value)
        return values, at

    def _take_rare(self, data: bytes, at: int, depth: int) -> tuple[Any, int]:
        letter = data[at : at + 1]
        if letter in b"bBI":
            end = at + 5 + _SIZED.unpack_from(data, at)[1]
            content = data[at + 5 : end]
            if letter == b"I":
                return int.from_bytes(content, "little", signed=True), end
            return content if letter == b"b" else bytearray(content), end
        if letter == b"c":
            return complex(*_COMPLEX.unpack_from(data, at)[1:]), at + _COMPLEX.size
        if letter not in b"qSO":
            raise Damaged(f"has a value of the unknown type {letter!r}")
        (parts,), end = self._take(data, at + 1, 1, depth - 1)
        if letter == b"q":
            return collections.deque(list.copy(parts[0]), parts[1]), end
        if letter == b"S":
            return build_space(self._spaces(), *parts), end
        array = np.empty(list.__len__(parts[1]), object)
        for place, item in enumerate(parts[1]):
            array[place] = item
        return array.reshape(parts[0]), end

    def _read_layout(self, data: bytes) -> tuple[Any, tuple[int, ...], int]:
        if np is None:
            raise Damaged("holds one of NumPy's values, and this Python has no NumPy")
        described, shape = _LayoutDecoder(self._spaces).decode(data)
        dtype = _build_dtype(described)
        if dtype.subdtype or type(shape) is not tuple or not all(type(each) is int and each >= 0 for each in shape):
            raise Damaged("holds an array with no proper shape")
        # An array of no bytes may still have very many rows or entries.
        if math.prod(filter(None, shape[:MAX_DEPTH])) > (MAX_BYTES if dtype.itemsize else LARGE):
            raise Damaged("holds an array that is too large")
        if len(self._layouts) > _MAX_LAYOUTS:
            self._layouts.clear()
        layout = self._layouts[data] = dtype, shape, math.prod(shape[:MAX_DEPTH]) * dtype.itemsize
        return layout

    def _take_array(self, data: bytes, at: int) -> tuple[Any, int]:
        letter, length = _SIZED.unpack_from(data, at)
        start = at + 5 + length
        layout = data[at + 5 : start]
        dtype, shape, size = self._layouts.get(layout) or self._read_layout(layout)
        if size >= LARGE:
            self.wanted += size + -size % _ALIGNMENT
        if letter == b"A":
            if self.memory is None or size < LARGE or self.wanted > len(self.memory):
                raise Damaged("has more in shared memory than fits there")
            offset = int.from_bytes(data[start : start + 4], "little")
            return np.ndarray(shape, dtype, self.memory, offset).copy(), start + 4
        array = np.ndarray(shape, dtype, data, start)
        return array.copy() if letter == b"a" else array.copy()[()], start + size


class _LayoutDecoder(Decoder):
    """Reads a dtype and a shape."""

    def _take_array(self, data: bytes, at: int) -> tuple[Any, int]:
        raise Damaged("has an array in the place of a dtype or a shape")
