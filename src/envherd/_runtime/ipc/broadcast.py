"""Versions of a value that the caller writes once and every worker reads: weights, or a population.

    index ──> catalogue ──> version 7: a block of the group's memory, which readers copy
                       └──> version 8: a file of its own, which readers map copy-on-write

A version lives until a later `write` does not ask to keep it. The writer never waits for a reader, so a reader
checks afterwards that what it took was still there.

A block is used again, which is quick, and so it must be copied. A file is never written twice, and the system keeps
it for as long as anyone maps it. So a large value exists once however many workers hold it, and for however long.
"""

from __future__ import annotations

import mmap
import pickle
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from envherd._runtime import system
from envherd._runtime.ipc.channel import Buffer, fence
from envherd._runtime.ipc.memory import Allocator, Block
from envherd._runtime.serialization.sharing import PrivateMap
from envherd._runtime.system import limits

# A reader's own bytes, which it may keep and change.
Contents = bytearray | mmap.mmap

# From this size on a version gets a file. Fresh pages take several times as long to fill as those of a block.
LARGE = 1 << 24

# The index is the first block of a group's memory. Its words are the newest version, and the count of catalogues
# written. Catalogues take turns in two slots, each of which has the offset and size of a block.
_INDEX = Block(0, mmap.ALLOCATIONGRANULARITY)
_NEWEST = 0
_EDITION = 1
_SLOTS = 2

# A block begins with two words: the number of what it holds (0 while it is being written), and its length.
_STAMP = 0
_LENGTH = 1
_HEADER_SIZE = 64

# Where a version lies: the offset of its block or the name of its file, then the size of that.
_Catalogue = dict[int, tuple[int | str, int]]


class VersionGone(LookupError):
    """The version that a reader asked for is no longer kept."""

    def __init__(self, version: int) -> None:
        super().__init__(f"version {version} of the broadcast is no longer kept")


class _StampedBlock:
    """A block that can be read while it is written over. The stamp is cleared first and set last."""

    def __init__(self, block: Block, memory: mmap.mmap) -> None:
        self.place = block.offset, block.size
        self._header = memoryview(memory)[:_HEADER_SIZE].cast("q")
        self._body = memoryview(memory)[_HEADER_SIZE:]
        self.room = len(self._body)

    def write(self, stamp: int, parts: Sequence[Buffer]) -> None:
        self._header[_STAMP] = 0
        fence()
        self._header[_LENGTH] = _concatenate(parts, self._body)
        fence()
        self._header[_STAMP] = stamp

    def read(self, stamp: int) -> bytearray | None:
        """A copy of what was written under `stamp`; None if that has been written over. No stamp comes twice."""
        if self._header[_STAMP] != stamp:
            return None
        fence()
        data = bytearray(self._body[: self._header[_LENGTH]])
        fence()
        return data if self._header[_STAMP] == stamp else None


class _File(NamedTuple):
    file: system.SharedFile
    place: tuple[str, int]


def _concatenate(parts: Sequence[Buffer], into: memoryview) -> int:
    at = 0
    for part in parts:
        into[at : at + len(part)] = part
        at += len(part)
    return at


def _write_file(parts: Sequence[Buffer], length: int) -> _File:
    limits.check_shared_memory(length)
    try:
        file = system.SharedFile(length)
        file.write(parts)
    except OSError as error:
        raise limits.shared_memory_refused(length, error) from error
    return _File(file, (file.name, length))


class BroadcastWriter:
    """The caller's side."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        block, memory = allocator.allocate(_INDEX.size)
        assert block == _INDEX
        self._index = memoryview(memory).cast("q")
        self._versions: dict[int, _StampedBlock | _File] = {}
        self._catalogues: dict[int, _StampedBlock] = {}  # by slot
        # Oldest first. No block goes back to the allocator, for a reader may be in it.
        self._spare: deque[_StampedBlock] = deque()

    def write(self, parts: Sequence[Buffer], keep: Collection[int] = (), version: int = 0) -> int:
        """Publish the concatenation of `parts`, and drop the earlier versions that are not in `keep`.

        Returns its version: the next, or `version` to skip ahead.
        """
        version = version or self._index[_NEWEST] + 1
        versions = {number: stored for number, stored in self._versions.items() if number in keep}
        versions[version] = self._store(version, parts)
        # In this order: whoever sees a version finds it in the catalogue, and a file is closed only once it is
        # out of the catalogue.
        self._write_catalogue({number: stored.place for number, stored in versions.items()})
        self._index[_NEWEST] = version
        fence()
        earlier = self._versions
        self._versions = versions
        for number, stored in earlier.items():
            if number not in versions and isinstance(stored, _StampedBlock):
                self._spare.append(stored)
        return version

    def read(self, version: int) -> Contents:
        """As `BroadcastReader.read_version`."""
        stored = self._versions.get(version)
        if isinstance(stored, _File):
            return system.SharedFile.open(*stored.place, PrivateMap)
        data = None if stored is None else stored.read(version)
        if data is None:
            raise VersionGone(version)
        return data

    def _store(self, version: int, parts: Sequence[Buffer]) -> _StampedBlock | _File:
        length = sum(map(len, parts))
        if length >= LARGE and len(self._versions) < system.SharedFile.room():
            return _write_file(parts, length)
        for block in self._spare:
            if block.room >= length:
                self._spare.remove(block)
                break
        else:
            block = self._allocate(length, outgrown=max((spare.room for spare in self._spare), default=0))
        block.write(version, parts)
        return block

    def _allocate(self, length: int, outgrown: int) -> _StampedBlock:
        """Growing by at least half bounds what a value that keeps growing leaves unused."""
        return _StampedBlock(*self._allocator.allocate(_HEADER_SIZE + max(length, outgrown * 3 // 2)))

    def _write_catalogue(self, catalogue: _Catalogue) -> None:
        data = pickle.dumps(catalogue)
        edition = self._index[_EDITION] + 1
        slot = edition % 2
        block = self._catalogues.get(slot)
        if block is None or block.room < len(data):
            block = self._catalogues[slot] = self._allocate(len(data), outgrown=block.room if block else 0)
        block.write(edition, [data])
        offset, size = block.place
        self._index[_SLOTS + 2 * slot] = offset
        self._index[_SLOTS + 2 * slot + 1] = size
        fence()
        self._index[_EDITION] = edition
        fence()


class BroadcastReader:
    """A worker's side."""

    def __init__(self) -> None:
        self._index = memoryview(_INDEX.open()).cast("q")
        self._blocks: dict[int, _StampedBlock] = {}  # by offset

    @property
    def version(self) -> int:
        """The newest version; 0 before the first."""
        return self._index[_NEWEST]

    def read(self) -> tuple[int, Contents]:
        """The newest version, and its bytes. There must be one."""
        while True:
            catalogue = self._read_catalogue()
            version = max(catalogue)
            data = self._load(version, catalogue)
            if data is not None:
                return version, data

    def read_version(self, version: int) -> Contents:
        """The bytes of a version that has been published. Raises VersionGone if it was not kept."""
        catalogue = self._read_catalogue()
        data = self._load(version, catalogue) if version in catalogue else None
        if data is None:
            raise VersionGone(version)
        return data

    def _load(self, version: int, catalogue: _Catalogue) -> Contents | None:
        """None if the version was dropped meanwhile."""
        where, size = catalogue[version]
        if isinstance(where, int):
            return self._block(where, size).read(version)
        # The name of a file that has been closed may lead nowhere, or to another file.
        try:
            data = system.SharedFile.open(where, size, PrivateMap)
        except (OSError, ValueError):
            if version in self._read_catalogue():
                raise
            return None
        return data if version in self._read_catalogue() else None

    def _read_catalogue(self) -> _Catalogue:
        index = self._index
        while True:
            edition = index[_EDITION]
            fence()
            slot = _SLOTS + 2 * (edition % 2)
            offset = index[slot]
            size = index[slot + 1]
            fence()
            # The writer comes back to this slot only after it has counted the next edition.
            if index[_EDITION] != edition:
                continue
            data = self._block(offset, size).read(edition)
            if data is not None:
                catalogue: _Catalogue = pickle.loads(data)
                return catalogue

    def _block(self, offset: int, size: int) -> _StampedBlock:
        if offset not in self._blocks:
            block = Block(offset, size)
            self._blocks[offset] = _StampedBlock(block, block.open())
        return self._blocks[offset]
