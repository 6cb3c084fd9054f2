"""One value that the caller writes once and every worker reads: weights, or a population.

There are two slots, and the writer fills the one that is not current, so it never waits for a reader. A
reader copies a slot, then checks that its version is still there; if not, it starts again with the newer one.
"""

from __future__ import annotations

import mmap
from collections.abc import Sequence

from envherd._runtime.ipc.channel import Buffer, fence
from envherd._runtime.ipc.memory import Allocator, Block

# The index is the first block of a group's memory. Its first word is twice the newest version plus the number
# of its slot, so that one store publishes both. Then, for each slot:
_INDEX = Block(0, mmap.ALLOCATIONGRANULARITY)
_NEWEST = 0
_VERSION, _OFFSET, _SIZE, _LENGTH = range(4)


def _slot(words: memoryview, place: int) -> memoryview:
    return words[8 + 4 * place :]


class BroadcastWriter:
    """The caller's side."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        block, memory = allocator.allocate(_INDEX.size)
        assert block == _INDEX
        self._words = memoryview(memory).cast("q")
        self._blocks: dict[int, tuple[Block, mmap.mmap]] = {}

    def write(self, parts: Sequence[Buffer], version: int = 0) -> int:
        """Publish the concatenation of `parts`. Returns its version: the next, or `version` to skip ahead."""
        newest, current = divmod(self._words[_NEWEST], 2)
        version, place, length = version or newest + 1, 1 - current, sum(map(len, parts))
        if place not in self._blocks or self._blocks[place][0].size < length:
            # The old block is not given back, for a reader may be in it. Growing by half bounds the waste.
            grown = self._blocks[place][0].size * 3 // 2 if place in self._blocks else 0
            self._blocks[place] = self._allocator.allocate(max(length, grown))
        block, memory = self._blocks[place]
        slot = _slot(self._words, place)
        slot[_VERSION] = 0
        fence()
        at = 0
        for part in parts:
            memory[at : at + len(part)] = part
            at += len(part)
        slot[_OFFSET], slot[_SIZE], slot[_LENGTH] = block.offset, block.size, length
        fence()
        slot[_VERSION] = version
        fence()
        self._words[_NEWEST] = 2 * version + place
        return version


class BroadcastReader:
    """A worker's side."""

    def __init__(self) -> None:
        self._words = memoryview(_INDEX.open()).cast("q")
        self._maps: dict[Block, mmap.mmap] = {}

    @property
    def version(self) -> int:
        """The newest version; 0 before the first."""
        return self._words[_NEWEST] >> 1

    def read(self) -> tuple[int, bytearray]:
        """The newest version, and a private copy of its bytes. There must be one."""
        while True:
            version, place = divmod(self._words[_NEWEST], 2)
            slot = _slot(self._words, place)
            fence()
            block, length = Block(slot[_OFFSET], slot[_SIZE]), slot[_LENGTH]
            fence()
            if slot[_VERSION] != version:
                continue
            if block not in self._maps:
                self._maps[block] = block.open()
            data = bytearray(memoryview(self._maps[block])[:length])
            fence()
            if slot[_VERSION] == version:
                return version, data
