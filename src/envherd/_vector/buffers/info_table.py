"""Packed infos in shared memory, so that a lockstep step with the usual infos needs no reply from any worker.

A schema first comes in a reply. The caller then gives it a table with a row for each env, and lists its digest. Only
from then on do workers use it, for a reply may be dropped unread. Each env's mark says which table holds its info.
"""

from __future__ import annotations

import functools
import hashlib
import mmap
import struct
from collections.abc import Callable
from typing import Any

from envherd._vector.buffers.infos import Report, Tables
from envherd._vector.buffers.schemas import MAX_SCHEMAS, Table, schema_of

# A mark is a place in the list, from 1. The tables' rows for one env may take so many bytes together.
_MAX_TABLES = 63
_ROOM = 4096
_LIST = 2 * 8 * (_MAX_TABLES + 1)


def size(num_envs: int) -> int:
    return _LIST + (_ROOM + 1) * num_envs


@functools.lru_cache(maxsize=MAX_SCHEMAS)
def _digest(schema: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(schema, digest_size=8).digest(), "little")


class _SharedInfoTable:
    def __init__(self, memory: mmap.mmap, offset: int, num_envs: int) -> None:
        view = memoryview(memory)[offset : offset + size(num_envs)]
        self._digests = view[: _LIST // 2].cast("Q")
        self._starts = view[_LIST // 2 : _LIST].cast("Q")
        self._tables = view[_LIST:-num_envs]
        self._marks = view[-num_envs:]


class SharedInfoWriter(_SharedInfoTable):
    """A worker's side.

    Attributes:
        used: its envs may have marks, so each step must begin with `clear`.
    """

    def __init__(self, memory: mmap.mmap, offset: int, num_envs: int, envs: range) -> None:
        super().__init__(memory, offset, num_envs)
        self._own_marks = self._marks[envs.start : envs.stop]
        self._no_marks = bytes(len(envs))
        self._listed: dict[bytes, tuple[int, int]] = {}
        # By the keys and types of an info that holds only numbers: what packs it, where, and its mark.
        self._flat: dict[tuple[Any, ...], tuple[Callable[..., None], int, int, int]] = {}
        self.used = False
        self.clear()

    def clear(self) -> None:
        self._own_marks[:] = self._no_marks

    def writer(self, otherwise: Callable[[int, Any], None]) -> Callable[[int, Any], None]:
        """A function that writes an env's info if it holds only numbers, and `write` has had one like it."""
        find = self._flat.get
        tables = self._tables
        marks = self._marks

        def write_info(env: int, info: Any) -> None:
            if type(info) is dict and (found := find((*info, *map(type, info.values())))) is not None:
                pack_into, start, width, marks[env] = found
                try:
                    return pack_into(tables, start + env * width, *info.values())
                except struct.error:  # an integer that does not fit
                    marks[env] = 0
            return otherwise(env, info)

        return write_info

    def write(self, env: int, info: dict[Any, Any], schema: bytes, row: bytes) -> bool:
        """False if the caller has not listed this schema."""
        found = self._listed.get(schema) or self._look_up(info, schema)
        if found is None:
            return False
        self._marks[env], start = found
        start += env * len(row)
        self._tables[start : start + len(row)] = row
        return True

    def _look_up(self, info: dict[Any, Any], data: bytes) -> tuple[int, int] | None:
        digests = self._digests.tolist()
        if (digest := _digest(data)) not in digests:
            return None
        mark = digests.index(digest)
        start = self._starts[mark]
        if (schema := schema_of(data)).is_flat:
            self._flat[(*info, *map(type, info.values()))] = schema.row.pack_into, start, schema.row.size, mark
        self.used = True
        self._listed[data] = mark, start
        return mark, start


class SharedInfoReader(_SharedInfoTable):
    """The caller's side. What it returns refers to the shared memory, and so holds until the next step."""

    def __init__(self, memory: mmap.mmap, offset: int, num_envs: int) -> None:
        super().__init__(memory, offset, num_envs)
        self._count = num_envs
        self._end = 0
        self._seen = {b""}
        self.listed: list[tuple[bytes, memoryview]] = []
        # By all the marks, where they are the same. Ready-made, because this is nearly every step.
        self._usual: dict[bytes, Report | None] = {bytes(num_envs): None}

    def learn(self, tables: Tables) -> None:
        """List the new schemas of some replies, as far as there is room."""
        for data in tables.keys() - self._seen:
            schema = schema_of(data)
            start = self._end
            end = self._end + self._count * schema.row.size
            if len(self.listed) < _MAX_TABLES and end <= len(self._tables):
                self._end = end
                table = self._tables[start:end]
                report = Report()
                report.infos[data] = list(range(self._count)), [table]
                report.vector_info = Table(schema, table).vector_info
                self.listed.append((data, table))
                mark = len(self.listed)
                self._usual[bytes([mark]) * self._count] = report
                self._starts[mark] = start
                self._digests[mark] = _digest(data)
                self._seen.add(data)

    def read(self) -> Report | None:
        """The infos that the last step left here. Do not change the result."""
        marks = self._marks.tobytes()
        if marks in self._usual:
            return self._usual[marks]
        report = Report()
        for mark in set(marks) - {0}:
            data, table = self.listed[mark - 1]
            envs = [env for env, each in enumerate(marks) if each == mark]
            width = len(table) // self._count
            report.infos[data] = envs, [table[env * width : (env + 1) * width] for env in envs]
        return report
