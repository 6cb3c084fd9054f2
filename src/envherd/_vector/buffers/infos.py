"""Infos on their way from envs to the caller, and their batching as Gymnasium does it.

They travel as rows, in one table for each schema, and become columns without a loop over envs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from envherd._env.results import wrong_info
from envherd._runtime.serialization import pickling
from envherd._vector.buffers.schemas import RowMaker, Table, objects, schema_of
from envherd._vector.buffers.step_buffer import Array

# Maps a schema to its envs and their rows, of which several may share one piece of bytes.
# The empty schema holds pickled infos, one a piece.
Tables = dict[bytes, tuple[list[int], list[bytes | memoryview]]]


class StepInfos:
    """The infos of one step or reset.

    Attributes:
        final_infos, final_observations: of same-step autoresets. Each of the latter is {"obs": observation}.
        vector_info: if this is set, it makes the whole vector info.
    """

    __slots__ = ("final_infos", "final_observations", "infos", "vector_info")

    def __init__(self) -> None:
        self.infos: Tables = {}
        self.final_infos: Tables = {}
        self.final_observations: Tables = {}
        self.vector_info: Callable[[], dict[Any, Any]] | None = None

    def split(self, envs: set[int]) -> tuple[StepInfos, StepInfos]:
        """The report of `envs`, and that of the others. Each row must be a piece of its own, as it is in replies."""
        parts = StepInfos(), StepInfos()
        for name in ("infos", "final_infos", "final_observations"):
            for schema, table in getattr(self, name).items():
                for env, row in zip(*table, strict=True):
                    join(getattr(parts[env not in envs], name), {schema: ([env], [row])})
        return parts


class Packer:
    """A worker's side: collects one step's infos in `tables`."""

    def __init__(self) -> None:
        self.tables: Tables = {}
        self._rows = RowMaker()

    def make_row(self, env: int, info: Any) -> tuple[bytes, bytes] | None:
        """The schema and the row; None for an empty info."""
        if not isinstance(info, dict):
            raise wrong_info(info, f"env {env}")
        return self._rows.make(env, info) if info else None

    def add_row(self, env: int, schema: bytes, row: bytes) -> None:
        envs, rows = self.tables.setdefault(schema, ([], []))
        envs.append(env)
        rows.append(row)

    def add(self, env: int, info: Any) -> None:
        if (made := self.make_row(env, info)) is not None:
            self.add_row(env, *made)

    def take(self) -> Tables:
        tables = self.tables
        self.tables = {}
        return tables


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
        if data and envs == list(range(count)):
            into.update(Table(schema_of(data), b"".join(rows)).vector_info())
            return
    parts = []
    for data, (envs, rows) in tables.items():
        at = envs if places is None else [places[env] for env in envs]
        parts += [(at, data, rows)] if data else [([place], b"", [row]) for place, row in zip(at, rows, strict=True)]
    for at, data, rows in sorted(parts, key=lambda part: min(part[0])):  # the first env sets a key's dtype
        if not data:
            _put_info(into, pickling.loads(rows[0]), at[0], count)
        elif not _put_table(into, Table(schema_of(data), b"".join(rows)), np.array(at), count):
            for place, info in zip(at, schema_of(data).infos(rows), strict=True):
                _put_info(into, info, place, count)


def _put_table(into: dict[Any, Any], table: Table, at: Array, count: int) -> bool:
    """False if it has a dict where another env has none. Its dicts must then go into that column whole."""
    dicts = [into]
    for parent, key, values in table.columns():
        if values is not None:
            _put(dicts[parent], key, values, at, count)
        elif isinstance(dicts[parent].setdefault(key, {}), dict):
            dicts.append(dicts[parent][key])
            mark(dicts[parent], key, at, count)
        else:
            return False
    return True


def _put_info(into: dict[Any, Any], info: dict[Any, Any], place: int, count: int) -> None:
    at = slice(place, place + 1)
    for key, value in info.items():
        if key != "final_obs" and isinstance(value, dict) and isinstance(into.setdefault(key, {}), dict):
            _put_info(into[key], value, place, count)
            mark(into, key, place, count)
        elif key != "final_obs" and (type(value) in (int, float, bool) or isinstance(value, np.number | np.ndarray)):
            _put(into, key, np.array([value]), at, count)
        else:
            _put(into, key, objects([value]), at, count)


def _put(into: dict[Any, Any], key: Any, values: Array, at: Any, count: int) -> None:
    column = into.get(key)
    if column is None:
        shape = (count, *values.shape[1:])
        column = np.empty(shape, object) if values.dtype == object else np.zeros(shape, values.dtype)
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
    return objects([value if known else None for value, known in zip(column, filled, strict=True)]), objects(values)


def mark(into: dict[Any, Any], key: Any, at: Any, count: int) -> None:
    """Set these envs in the mask of `key`."""
    if f"_{key}" not in into:
        into[f"_{key}"] = np.zeros(count, bool)
    into[f"_{key}"][at] = True
