"""Turns an info into a row of bytes, and rows back into infos or into columns.

A schema is the keys and types of an info, with those of the dicts inside it. A row holds the numbers, the numeric
arrays and the tensors, each in a place of its own. All other values, such as words and tuples, are pickled together
into the row's tail. The few infos that no schema can describe are pickled whole, and have the empty schema.
"""

from __future__ import annotations

import enum
import functools
import importlib
import marshal
import pickle
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.arrays import view_of_tensor
from envherd._runtime.serialization.pickling import ATOMS
from envherd._vector.buffers.step_buffer import Array

# As in Gymnasium, a column of Python integers has NumPy's default dtype: 32 bits on Windows, before NumPy 2.
_DEFAULT_INTEGER = "q" if np.dtype(int).itemsize == 8 else "i"
_CODES: dict[type, str] = {
    **{float: "d", int: _DEFAULT_INTEGER, bool: "?", np.float64: "d", np.float32: "f", np.bool_: "?"},
    **{np.int64: "q", np.int32: "i", np.int16: "h", np.int8: "b"},
    **{np.uint64: "Q", np.uint32: "I", np.uint16: "H", np.uint8: "B"},
}
_SCALARS = list(_CODES)
MAX_SCHEMAS = 256
# A tail's room is a power of two, so that infos whose words differ in length mostly have one schema.
SHORTEST_TAIL = 64
_LONGEST_TAIL = 1 << 16
_END_OF_DICT = object()


class FieldKind(enum.IntEnum):
    NUMBER = 0
    ARRAY = 1
    TENSOR = 2
    DICT = 3
    OTHER = 4


class _Field(NamedTuple):
    """One entry of an info. `parent` is 0 in the info itself, and n in the nth dict inside it."""

    parent: int
    key: Any
    form: int
    dtype: str = ""
    shape: tuple[int, ...] = ()
    scalar: int = 0
    """For a number, the place of its type in `_SCALARS`."""


def _take_apart(info: dict[Any, Any], signature: list[Any], fixed: list[Any], others: list[Any]) -> None:
    """Adds to the three lists: what decides the schema, the values that have a place, and those for the tail."""
    for key, value in info.items():
        kind = type(value)
        signature += key, kind
        if kind in _CODES:
            fixed.append(value)
        elif kind in ATOMS:
            others.append(value)
        elif kind is dict:
            _take_apart(value, signature, fixed, others)
            signature.append(_END_OF_DICT)
        elif (array := value if kind is ndarray else view_of_tensor(value)) is not None:
            signature += array.dtype, array.shape
            fixed.append(array.tobytes())
        else:
            others.append(value)


def _describe(info: dict[Any, Any], parent: int, fields: list[_Field]) -> bool:
    """Adds the fields of `info`, in the order of `_take_apart`. False if it must be pickled whole."""
    for key, value in info.items():
        kind = type(value)
        if type(key) not in ATOMS or key == "final_obs":  # Gymnasium batches that key in a way of its own
            return False
        if kind in _CODES:
            fields.append(_Field(parent, key, FieldKind.NUMBER.value, "=" + _CODES[kind], (), _SCALARS.index(kind)))
        elif kind is dict:
            fields.append(_Field(parent, key, FieldKind.DICT.value))
            if not _describe(value, sum(field.form == FieldKind.DICT for field in fields), fields):
                return False
        elif (array := value if kind is ndarray else view_of_tensor(value)) is not None:
            if array.dtype.kind not in "biuf" or not array.size:
                return False
            form = FieldKind.ARRAY if kind is ndarray else FieldKind.TENSOR
            fields.append(_Field(parent, key, form.value, array.dtype.str, array.shape))
        elif isinstance(value, dict | ndarray | np.number):  # Gymnasium batches these subclasses by their contents
            return False
        else:
            fields.append(_Field(parent, key, FieldKind.OTHER.value))
    return True


class RowMaker:
    """A worker's side. It captures an info at once, so an env may reuse its dicts and arrays."""

    def __init__(self) -> None:
        self._formats: dict[tuple[Any, ...], tuple[bytes, Callable[..., bytes] | None]] = {}

    def make(self, env: int, info: dict[Any, Any]) -> tuple[bytes, bytes]:
        """The schema and the row."""
        signature: list[Any] = []
        fixed: list[Any] = []
        others: list[Any] = []
        tail_room = 0
        try:
            _take_apart(info, signature, fixed, others)
            if others:
                tail = pickling.dumps(others)
                fixed.append(tail)
                tail_room = SHORTEST_TAIL if len(tail) <= SHORTEST_TAIL else 1 << (len(tail) - 1).bit_length()
            key = (*signature, tail_room)
            schema, pack = self._formats.get(key) or self._learn(key, info, tail_room)
            if pack is not None:
                return schema, pack(*fixed)
        except (struct.error, RecursionError, pickle.PicklingError):
            # An integer that does not fit, or a dict inside itself. Or a value with no pickle, which `dumps` will name.
            pass
        return b"", pickling.dumps(info, f"the info of env {env}")

    def _learn(
        self, key: tuple[Any, ...], info: dict[Any, Any], tail_room: int
    ) -> tuple[bytes, Callable[..., bytes] | None]:
        if len(self._formats) > MAX_SCHEMAS:
            self._formats.clear()
        fields: list[_Field] = []
        self._formats[key] = b"", None
        if tail_room <= _LONGEST_TAIL and _describe(info, 0, fields):
            # Unlike a pickle, this version of marshal gives equal bytes for equal values in every worker.
            schema = marshal.dumps(([tuple(field) for field in fields], tail_room), 2)
            self._formats[key] = schema, schema_of(schema).row.pack
        return self._formats[key]


class Schema:
    """The keys and types of a table of rows.

    Attributes:
        tail_room: the bytes of a row's tail; 0 if it has none.
        places: for each field, its parent, its key, and whether it is a dict.
    """

    def __init__(self, data: bytes) -> None:
        fields, self.tail_room = marshal.loads(data)
        self.fields = [_Field(*field) for field in fields]
        self.places = [(field.parent, field.key, field.form == FieldKind.DICT) for field in self.fields]
        fixed = [field for field in self.fields if field.dtype]
        parts = [(f"f{at}", field.dtype, field.shape) for at, field in enumerate(fixed)]
        codes = [
            field.dtype[1:] if field.form == FieldKind.NUMBER else f"{np.dtype((field.dtype, field.shape)).itemsize}s"
            for field in fixed
        ]
        if self.tail_room:
            parts.append(("tail", f"V{self.tail_room}", ()))
            codes.append(f"{self.tail_room}s")
        self.dtype = np.dtype(parts)
        self.row = struct.Struct("=" + "".join(codes or ["x"]))  # an info of empty dicts still needs a row
        self._makers = [_maker(field) for field in self.fields]
        self._keys = [field.key for field in self.fields]
        self._is_plain = all(maker in (float, int, bool) for maker in self._makers)

    def infos(self, rows: list[bytes | memoryview]) -> list[dict[Any, Any]]:
        """Each row as the env returned it."""
        unpacked = self.row.iter_unpack(b"".join(rows))
        if self._is_plain:
            return [dict(zip(self._keys, values, strict=False)) for values in unpacked]
        return [self._info(values) for values in unpacked]

    def _info(self, values: tuple[Any, ...]) -> dict[Any, Any]:
        fixed = iter(values)
        others = iter(pickling.loads(values[-1]) if self.tail_room else ())
        dicts: list[dict[Any, Any]] = [{}]
        for (parent, key, is_dict), make in zip(self.places, self._makers, strict=False):
            if is_dict:
                dicts.append({})
                dicts[parent][key] = dicts[-1]
            else:
                dicts[parent][key] = next(others) if make is None else make(next(fixed))
        return dicts[0]


schema_of = functools.lru_cache(maxsize=MAX_SCHEMAS)(Schema)


def _maker(field: _Field) -> Callable[[Any], Any] | None:
    """What makes a field's value of what `struct` unpacks."""
    if field.form == FieldKind.NUMBER:
        return _SCALARS[field.scalar]
    if field.form == FieldKind.ARRAY:
        return lambda data: np.frombuffer(data, field.dtype).reshape(field.shape).copy()
    if field.form == FieldKind.TENSOR:
        return lambda data: _from_numpy()(np.frombuffer(data, field.dtype).reshape(field.shape).copy())
    return None


@functools.cache
def _from_numpy() -> Callable[[Array], Any]:
    return importlib.import_module("torch").from_numpy  # type: ignore[no-any-return]


def objects(values: Any) -> Array:
    """A column with each value as one object, even if it is a sequence."""
    return np.fromiter(values, object, len(values))


def _tensors(column: Array) -> Array:
    from_numpy = _from_numpy()
    own = column.copy()
    return objects([from_numpy(own[row, ...]) for row in range(len(own))])


class Table:
    """Rows of one schema, seen as columns. It shows what is in `rows` at the time of each call."""

    def __init__(self, schema: Schema, rows: bytes | memoryview) -> None:
        self._places = schema.places
        size = schema.row.size
        count = len(rows) // size
        self._everyone = np.ones(count, bool)
        # A pickle says where it ends, so the rest of its room does no harm.
        ends = range(size, len(rows) + 1, size) if schema.tail_room else ()
        self._tails = [rows[end - schema.tail_room : end] for end in ends]
        table = np.frombuffer(rows, schema.dtype) if schema.dtype.itemsize else None
        views = (table[name] for name in schema.dtype.names or () if table is not None)
        # For each field, what makes its column. None stands for a dict, and for a value in the tail.
        self._columns = [_column_maker(field, next(views)) if field.dtype else None for field in schema.fields]
        self._masks = [f"_{key}" for _, key, _ in self._places]

    def columns(self) -> Iterator[tuple[int, Any, Array | None]]:
        """For each field, its parent, its key, and a new array of its values; or None for a dict."""
        others = zip(*map(pickling.loads, self._tails), strict=True)
        for (parent, key, is_dict), make in zip(self._places, self._columns, strict=False):
            yield parent, key, make() if make else None if is_dict else objects(next(others))

    def vector_info(self) -> dict[Any, Any]:
        """What Gymnasium makes of the infos, if there is a row for every env."""
        others = zip(*map(pickling.loads, self._tails), strict=True) if self._tails else None
        everyone = self._everyone.copy
        dicts: list[dict[Any, Any]] = [{}]
        for (parent, key, is_dict), make, mask in zip(self._places, self._columns, self._masks):  # noqa: B905
            into = dicts[parent]
            if make is not None:
                into[key] = make()
            elif is_dict:
                into[key] = {}
                dicts.append(into[key])
            else:
                into[key] = objects(next(others))  # type: ignore[arg-type]
            into[mask] = everyone()
        return dicts[0]


def _column_maker(field: _Field, view: Array) -> Callable[[], Array]:
    if field.form == FieldKind.TENSOR:
        return functools.partial(_tensors, view)
    # Gymnasium takes `np.bool_` for no number, and gives it a column of objects.
    if field.form == FieldKind.NUMBER and _SCALARS[field.scalar] is np.bool_:
        return functools.partial(objects, view)
    return view.copy
