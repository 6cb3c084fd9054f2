"""Infos on their way from envs to the caller.

Infos that hold only numbers and numeric arrays travel as packed rows, one table for each set of keys and
types, and become columns without a loop over envs. Any other info is pickled. Either way it is captured
at once, so an env may reuse its dicts and arrays.
"""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from envherd._runtime.serialization import pickling
from envherd._vector.buffers.step_buffer import Array

# Maps a table's pickled schema to its envs and their rows, of which several may share one piece of bytes.
# The empty schema holds pickled infos, one a piece.
Tables = dict[bytes, tuple[list[int], list[bytes | memoryview]]]

# As in Gymnasium, a column of Python integers has NumPy's default dtype: 32 bits on Windows, before NumPy 2.
_DEFAULT_INTEGER = "q" if np.dtype(int).itemsize == 8 else "i"
_CODES: dict[type, str] = {
    **{float: "d", int: _DEFAULT_INTEGER, bool: "?", np.float64: "d", np.float32: "f", np.bool_: "?"},
    **{np.int64: "q", np.int32: "i", np.int16: "h", np.int8: "b"},
    **{np.uint64: "Q", np.uint32: "I", np.uint16: "H", np.uint8: "B"},
}
SCALARS = frozenset(_CODES)
_MAX_SCHEMAS = 256


class Report:
    """The infos of one step or reset.

    Attributes:
        final_infos, final_observations: of same-step autoresets. Each of the latter is {"obs": observation}.
        columns: if this is set, copies of them are the whole vector info.
    """

    __slots__ = ("columns", "final_infos", "final_observations", "infos")

    def __init__(self) -> None:
        self.infos: Tables = {}
        self.final_infos: Tables = {}
        self.final_observations: Tables = {}
        self.columns: list[tuple[str, Array]] | None = None

    def split(self, envs: set[int]) -> tuple[Report, Report]:
        """The report of `envs`, and that of the others. Each row must be a piece of its own, as it is in replies."""
        parts = Report(), Report()
        for name in ("infos", "final_infos", "final_observations"):
            for schema, table in getattr(self, name).items():
                for env, row in zip(*table, strict=True):
                    join(getattr(parts[env not in envs], name), {schema: ([env], [row])})
        return parts


def _field(value: Any) -> tuple[type, str, tuple[int, ...] | None] | None:
    if type(value) is np.ndarray:
        return (np.ndarray, value.dtype.str, value.shape) if value.dtype.kind in "biuf" and value.size else None
    return (type(value), "=" + _CODES[type(value)], None) if type(value) in _CODES else None


class Packer:
    """A worker's side: collects one step's infos in `tables`, but for the rows that a shared `table` takes."""

    def __init__(self) -> None:
        self.tables: Tables = {}
        self.table: Any = None
        self._formats: dict[tuple[Any, ...], tuple[bytes, Callable[..., bytes] | None]] = {}

    def add(self, env: int, info: dict[Any, Any]) -> None:
        if not isinstance(info, dict):
            raise TypeError(f"env {env}'s info must be a dict, got {repr(info)[:200]}")
        if not info:
            return
        values = info.values()
        signature = (*info, *map(type, values))
        schema, pack = self._formats.get(signature) or self._learn(signature, info)
        try:
            if pack is not None:
                row = pack(*values)
            elif schema:  # with arrays, whose shapes and dtypes may change from step to step
                longer = (*signature, *[(item.dtype, item.shape) for item in values if type(item) is np.ndarray])
                schema, pack = self._formats.get(longer) or self._learn(longer, info, arrays=True)
                if pack is not None:
                    row = pack(*[item.tobytes() if type(item) is np.ndarray else item for item in values])
        except struct.error:  # an integer that does not fit
            pack = None
        if pack is None:
            schema, row = b"", pickling.dumps(info, f"the info of env {env}")
        elif self.table is not None and self.table.write(env, schema, row):
            return
        table = self.tables.get(schema)
        if table is None:
            self.tables[schema] = [env], [row]
        else:
            table[0].append(env)
            table[1].append(row)

    def _learn(
        self, signature: tuple[Any, ...], info: dict[Any, Any], arrays: bool = False
    ) -> tuple[bytes, Callable[..., bytes] | None]:
        if len(self._formats) > _MAX_SCHEMAS:
            self._formats.clear()
        fields = [_field(value) for value in info.values()]
        known: tuple[bytes, Callable[..., bytes] | None]
        if not arrays and any(type(value) is np.ndarray for value in info.values()):
            known = b"arrays", None
        elif None in fields or not all(type(key) is str and key != "final_obs" for key in info):
            known = b"", None
        else:
            schema = pickle.dumps((list(info), fields))
            known = schema, schema_of(schema).row.pack
        self._formats[signature] = known
        return known

    def take(self) -> Tables:
        tables, self.tables = self.tables, {}
        return tables


class Schema:
    """The keys and types of a table."""

    def __init__(self, data: bytes) -> None:
        self.keys, fields = pickle.loads(data)
        self.kinds = [kind for kind, _, _ in fields]
        self.dtype = np.dtype([(f"f{at}", code, shape or ()) for at, (_, code, shape) in enumerate(fields)])
        self.names = self.dtype.names or ()
        sizes = [self.dtype[name].itemsize for name in self.names]
        codes = [
            f"{size}s" if kind is np.ndarray else _CODES[kind] for kind, size in zip(self.kinds, sizes, strict=True)
        ]
        self.row = struct.Struct("=" + "".join(codes))
        self.plain = all(kind in (float, int, bool) for kind in self.kinds)
        self.has_arrays = np.ndarray in self.kinds
        self._makers = [
            kind if shape is None else functools.partial(_array, code, shape) for kind, code, shape in fields
        ]

    def columns(self, rows: bytes | memoryview) -> list[tuple[str, Array]] | None:
        """Views of the vector info that a row for every env makes; None if it takes more than views."""
        if np.bool_ in self.kinds:
            return None
        table = np.frombuffer(rows, self.dtype)
        everyone = np.ones(len(table), bool)
        pairs = (((key, table[name]), (f"_{key}", everyone)) for key, name in zip(self.keys, self.names, strict=True))
        return [item for pair in pairs for item in pair]

    def infos(self, rows: list[bytes | memoryview]) -> list[dict[Any, Any]]:
        keys, unpacked = self.keys, self.row.iter_unpack(b"".join(rows))
        if self.plain:
            return [dict(zip(keys, values, strict=False)) for values in unpacked]
        makers = self._makers
        return [{key: make(value) for key, make, value in zip(keys, makers, row, strict=False)} for row in unpacked]


schema_of = functools.lru_cache(maxsize=_MAX_SCHEMAS)(Schema)


def _array(dtype: str, shape: tuple[int, ...], data: bytes) -> Array:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def join(into: Tables, more: Tables) -> None:
    """Add one reply's tables to those of earlier replies."""
    for schema, (envs, rows) in more.items():
        if schema in into:
            into[schema][0].extend(envs)
            into[schema][1].extend(rows)
        else:
            into[schema] = envs, rows


def as_dicts(tables: Tables) -> Iterable[tuple[int, dict[Any, Any]]]:
    """Each env that has an info, with the info as the env returned it."""
    for schema, (envs, rows) in tables.items():
        yield from zip(envs, schema_of(schema).infos(rows) if schema else map(pickling.loads, rows), strict=True)


def as_columns(tables: Tables, count: int, into: dict[Any, Any], places: dict[int, int] | None = None) -> None:
    """Add infos to a Gymnasium vector info. `places` gives each env's row; by default that is its index."""
    if len(tables) == 1 and places is None and not into:
        ((data, (envs, rows)),) = tables.items()
        if data and envs == list(range(count)) and (columns := schema_of(data).columns(b"".join(rows))):
            into.update({key: column.copy() for key, column in columns})
            return
    parts = []
    for data, (envs, rows) in tables.items():
        at = envs if places is None else [places[env] for env in envs]
        parts += [(at, data, rows)] if data else [([place], b"", [row]) for place, row in zip(at, rows, strict=True)]
    for at, data, rows in sorted(parts, key=lambda part: min(part[0])):  # the first env sets a key's dtype
        if not data:
            _put_info(into, pickling.loads(rows[0]), at, count)
            continue
        schema = schema_of(data)
        table = np.frombuffer(b"".join(rows), schema.dtype)
        for key, kind, name in zip(schema.keys, schema.kinds, schema.names, strict=False):
            # Gymnasium takes `np.bool_` for no number, and gives it an object column.
            _put(into, key, _objects(table[name]) if kind is np.bool_ else table[name], at, count)


def _objects(values: Any) -> Array:
    column = np.empty(len(values), object)
    for place, value in enumerate(values):
        column[place] = value
    return column


def _put_info(into: dict[Any, Any], info: dict[Any, Any], at: list[int], count: int) -> None:
    for key, value in info.items():
        if key != "final_obs" and isinstance(value, dict) and isinstance(into.setdefault(key, {}), dict):
            _put_info(into[key], value, at, count)
            mark(into, key, at, count)
        elif key != "final_obs" and (type(value) in (int, float, bool) or isinstance(value, np.number | np.ndarray)):
            _put(into, key, np.array([value]), at, count)
        else:
            _put(into, key, _objects([value]), at, count)


def _put(into: dict[Any, Any], key: Any, values: Array, at: list[int], count: int) -> None:
    column = into.get(key)
    if column is None:
        shape = (count, *values.shape[1:])
        column = np.full(shape, None) if values.dtype == object else np.zeros(shape, values.dtype)
    elif isinstance(column, dict):
        raise ValueError(f"info[{key!r}] is a dict in one env and not in another, so the infos cannot be batched")
    elif column.dtype != values.dtype or column.shape[1:] != values.shape[1:]:
        column, values = _reconcile(column, into[f"_{key}"], values)
    column[at] = values
    into[key] = column
    mark(into, key, at, count)


def _reconcile(column: Array, filled: Array, values: Array) -> tuple[Array, Array]:
    """Widen a column as far as is needed to hold `values` unchanged."""
    if values.dtype == object and all(isinstance(value, np.bool_) for value in values):
        values = values.astype(bool)
    if column.shape[1:] == values.shape[1:] and column.dtype.kind in "biufc" and values.dtype.kind in "biufc":
        if column.dtype.kind == "c" or values.dtype.kind != "c":
            with np.errstate(all="ignore"):
                if np.array_equal(values.astype(column.dtype), values, equal_nan=True):
                    return column, values
        return column.astype(np.result_type(column.dtype, values.dtype)), values
    return _objects([value if known else None for value, known in zip(column, filled, strict=True)]), _objects(values)


def mark(into: dict[Any, Any], key: Any, at: list[int], count: int) -> None:
    """Set these envs in the mask of `key`."""
    if f"_{key}" not in into:
        into[f"_{key}"] = np.zeros(count, bool)
    into[f"_{key}"][at] = True
