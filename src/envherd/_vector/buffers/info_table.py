"""Packed infos in shared memory, so that a lockstep step with the usual infos needs no reply from any worker.

A schema first comes in a reply. The caller then gives it a table with a row for each env, and lists its digest. Only
from then on do workers use it, for a reply may be dropped unread. Each env's mark says which table holds its info.
"""

from __future__ import annotations

import hashlib
import mmap
import struct
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

from envherd._vector.buffers.infos import Report, Tables, schema_of

# A mark is a place in the list, from 1. The tables' rows for one env may take so many bytes together.
_MAX_TABLES, _ROOM = 63, 2048
_LIST = 2 * 8 * (_MAX_TABLES + 1)


def size(num_envs: int) -> int:
    return _LIST + (_ROOM + 1) * num_envs


def _digest(schema: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(schema, digest_size=8).digest(), "little")


class _SharedInfoTable:
    def __init__(self, memory: mmap.mmap, offset: int, num_envs: int) -> None:
        view = memoryview(memory)[offset : offset + size(num_envs)]
        self._digests, self._starts = view[: _LIST // 2].cast("Q"), view[_LIST // 2 : _LIST].cast("Q")
        self._tables, self._marks = view[_LIST:-num_envs], view[-num_envs:]


class SharedInfoWriter(_SharedInfoTable):
    """A worker's side.

    Attributes:
        steady: in the last step, all its envs had infos of one schema, with no arrays. Try `write_all`.
        marked: some of its envs have a mark, so a step must `clear` them, unless `write_all` succeeds.
    """

    def __init__(self, memory: mmap.mmap, offset: int, num_envs: int, envs: range) -> None:
        super().__init__(memory, offset, num_envs)
        self._envs, self._own_marks = envs, self._marks[envs.start : envs.stop]
        self._listed: dict[bytes, tuple[int, int]] = {}
        self._schemas: dict[int, bytes] = {}
        self._signature: list[Any] = []
        self._usual: tuple[Callable[..., None], int, bytes] | None = None
        self.steady = self.marked = False
        self.clear()

    def clear(self) -> None:
        self._own_marks[:] = bytes(len(self._envs))
        self.steady = self.marked = False

    def write(self, env: int, schema: bytes, row: bytes) -> bool:
        """False if the caller has not listed this schema."""
        if schema not in self._listed:
            digests = self._digests.tolist()
            if (digest := _digest(schema)) not in digests:
                return False
            mark = digests.index(digest)
            self._listed[schema], self._schemas[mark] = (mark, self._starts[mark]), schema
        self.marked = True
        self._marks[env], at = self._listed[schema]
        at += env * len(row)
        self._tables[at : at + len(row)] = row
        return True

    def review(self) -> None:
        """After a step whose infos went through `write`: see whether they are `steady`."""
        marks = self._own_marks.tobytes()
        if marks[0] and marks.count(marks[0]) == len(marks):
            schema, count = schema_of(self._schemas[marks[0]]), len(marks)
            if self._usual is None or self._usual[2] != marks:
                pack = struct.Struct("=" + schema.row.format[1:] * count).pack_into
                self._usual = pack, self._starts[marks[0]] + self._envs.start * schema.row.size, marks
                self._signature = schema.keys * count + schema.kinds * count
            self.steady = not schema.has_arrays

    def write_all(self, infos: Collection[dict[Any, Any]]) -> bool:
        """Write an info for each env in one go, which is several times as fast. False unless all are as before."""
        values = [*chain.from_iterable(map(dict.values, infos))]
        if [*chain.from_iterable(infos), *map(type, values)] != self._signature or self._usual is None:
            return False
        pack, at, _ = self._usual
        try:
            pack(self._tables, at, *values)
        except struct.error:  # an integer that does not fit
            return False
        return True


class SharedInfoReader(_SharedInfoTable):
    """The caller's side. What it returns refers to the shared memory, and so holds until the next step."""

    def __init__(self, memory: mmap.mmap, offset: int, num_envs: int) -> None:
        super().__init__(memory, offset, num_envs)
        self._count, self._end = num_envs, 0
        self._seen = {b""}
        self.listed: list[tuple[bytes, memoryview]] = []
        # By all the marks, where they are the same. Ready-made, because this is nearly every step.
        self._usual: dict[bytes, Report | None] = {bytes(num_envs): None}

    def learn(self, tables: Tables) -> None:
        """List the new schemas of some replies, as far as there is room."""
        for data in tables.keys() - self._seen:
            schema = schema_of(data)
            start, end = self._end, self._end + self._count * schema.row.size
            if len(self.listed) < _MAX_TABLES and end <= len(self._tables):
                self._end, table, report = end, self._tables[start:end], Report()
                report.infos[data] = list(range(self._count)), [table]
                report.columns = schema.columns(table)
                self.listed.append((data, table))
                mark = len(self.listed)
                self._usual[bytes([mark]) * self._count] = report
                self._starts[mark], self._digests[mark] = start, _digest(data)
                self._seen.add(data)

    def read(self) -> Report | None:
        """The infos that the last step left here. Do not change the result."""
        marks = self._marks.tobytes()
        if marks in self._usual:
            return self._usual[marks]
        report = Report()
        for mark in set(marks) - {0}:
            data, table = self.listed[mark - 1]
            envs, width = [env for env, each in enumerate(marks) if each == mark], len(table) // self._count
            report.infos[data] = envs, [table[env * width : (env + 1) * width] for env in envs]
        return report
