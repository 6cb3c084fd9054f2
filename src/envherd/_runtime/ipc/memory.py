"""Blocks of shared memory that have no name to leak, and cannot fault for want of pages."""

from __future__ import annotations

import dataclasses
import mmap
import weakref

from envherd._runtime import system
from envherd._runtime.system import limits
from envherd._runtime.system.interface import Mappable

_inherited: Mappable | None = None
_opened: list[weakref.ref[mmap.mmap]] = []


@dataclasses.dataclass(frozen=True)
class Block:
    """Where a block lies. Pickle it to a worker, which calls `open`."""

    offset: int
    size: int

    def open(self) -> mmap.mmap:
        """Map the block, in a worker of the group that made it."""
        assert _inherited is not None
        memory = _inherited.map(self.offset, self.size)
        _opened.append(weakref.ref(memory))
        return memory


class LocalBlock(Block):
    """Memory of this process, for a service that runs in it."""

    _maps: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, memory: mmap.mmap) -> LocalBlock:
        cls._maps[id(memory)] = memory
        return cls(id(memory), len(memory))

    def open(self) -> mmap.mmap:
        return self._maps[self.offset]


def make_private() -> None:
    """In a child of a worker: let nothing that it writes to the blocks reach anyone."""
    for memory in filter(None, (each() for each in _opened)):
        system.worker.make_private(memory)


def inherit(file: Mappable) -> None:
    """In a worker, adopt the group's memory."""
    global _inherited
    _inherited = file


class Allocator:
    """Hands out the blocks of one group, from one file that every worker inherits."""

    def __init__(self) -> None:
        self.file = system.MemoryFile.create()
        self._end = 0
        self._free: dict[int, list[Block]] = {}

    def allocate(self, size: int) -> tuple[Block, mmap.mmap]:
        """A zeroed block and the caller's map of it. Raises ResourceLimitError if it does not fit."""
        size = -(-max(size, 1) // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        limits.check_shared_memory(size)
        spare = self._free.get(size)
        block = spare[-1] if spare else Block(self._end, size)
        try:
            self.file.reserve(block.offset, size)
            memory = self.file.map(block.offset, size)
        except OSError as error:
            raise limits.shared_memory_refused(size, error) from error
        if spare:
            spare.pop()
        else:
            self._end += size
        return block, memory

    def free(self, block: Block, memory: mmap.mmap) -> None:
        """Take back a block that no process will touch again."""
        self.file.discard(block.offset, memory)
        self._free.setdefault(block.size, []).append(block)
