"""Packed infos in shared memory, so that a lockstep step with the usual infos needs no reply from any worker.

A schema first comes in a reply. The caller then gives it a table with a row for each env, and lists its digest. Only
from then on do workers use it, for a reply may be dropped unread. Each env's mark says which table holds its info.
"""

from __future__ import annotations

import functools
import hashlib
import mmap
from typing import Any

from envherd._vector.buffers.infos import StepInfos, Tables
from envherd._vector.buffers.row_writers import Write, compile_writer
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
        # By schema: its mark, its table, and its writer.
        self._listed: dict[bytes, tuple[int, memoryview, Write]] = {}
        self.used = False
        self.clear()

    def clear(self) -> None:
        self._own_marks[:] = self._no_marks

    def writer_for(self, data: bytes, sample: dict[Any, Any], otherwise: Write) -> Write | None:
        """A quick way to write infos like `sample`, whose schema is `data`. None if the caller has not listed that."""
        if data not in self._listed:
            digests = self._digests.tolist()
            if (digest := _digest(data)) not in digests:
                return None
            mark = digests.index(digest)
            table = self._tables[self._starts[mark] :]
            writer = compile_writer(schema_of(data), sample, table, self._marks, mark, otherwise)
            self._listed[data] = mark, table, writer
            self.used = True
        return self._listed[data][2]

    def write(self, env: int, schema: bytes, row: bytes) -> None:
        """For a schema that has a writer."""
        self._marks[env], table, _ = self._listed[schema]
        table[env * len(row) : (env + 1) * len(row)] = row


class SharedInfoReader(_SharedInfoTable):
    """The caller's side. What it returns refers to the shared memory, and so holds until the next step."""

    def __init__(self, memory: mmap.mmap, offset: int, num_envs: int) -> None:
        super().__init__(memory, offset, num_envs)
        self._count = num_envs
        self._end = 0
        self._seen = {b""}
        self.listed: list[tuple[bytes, memoryview]] = []
        # In nearly every step all envs have one schema, and so one mark. These are ready-made for such rows of marks.
        self._usual: dict[bytes, StepInfos | None] = {bytes(num_envs): None}

    def learn(self, tables: Tables) -> None:
        """List the new schemas of some replies, as far as there is room."""
        for data in tables.keys() - self._seen:
            schema = schema_of(data)
            start = self._end
            end = self._end + self._count * schema.row.size
            if len(self.listed) < _MAX_TABLES and end <= len(self._tables):
                self._end = end
                table = self._tables[start:end]
                report = StepInfos()
                report.infos[data] = list(range(self._count)), [table]
                report.vector_info = Table(schema, table).vector_info
                self.listed.append((data, table))
                mark = len(self.listed)
                self._usual[bytes([mark]) * self._count] = report
                self._starts[mark] = start
                self._digests[mark] = _digest(data)
                self._seen.add(data)

    def read(self) -> StepInfos | None:
        """The infos that the last step left here. Do not change the result."""
        marks = self._marks.tobytes()
        if marks in self._usual:
            return self._usual[marks]
        report = StepInfos()
        for mark in set(marks) - {0}:
            data, table = self.listed[mark - 1]
            envs = [env for env, each in enumerate(marks) if each == mark]
            width = len(table) // self._count
            report.infos[data] = envs, [table[env * width : (env + 1) * width] for env in envs]
        return report
