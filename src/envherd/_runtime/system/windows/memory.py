"""Shared memory on Windows: sections of the paging file, which vanish with their last handle."""

from __future__ import annotations

import errno
import mmap
import sys
import uuid
from collections.abc import Iterable

assert sys.platform == "win32"

_COMMITMENT_LIMIT = 1455
_ZEROS = 1 << 20


class MemoryFile:
    """Looks like one file. A section cannot grow, so each block is one, named after its offset."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._sections: dict[int, mmap.mmap] = {}

    @classmethod
    def create(cls) -> MemoryFile:
        return cls(f"envherd-{uuid.uuid4().hex}")

    def reserve(self, offset: int, size: int) -> None:
        """Commit the pages now. A shortage is an OSError here."""
        if offset not in self._sections:
            try:
                self._sections[offset] = self.map(offset, size)
            except OSError as error:
                if error.winerror != _COMMITMENT_LIMIT:
                    raise
                raise OSError(errno.ENOMEM, error.strerror) from error

    def map(self, offset: int, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, tagname=f"{self.name}-{offset}")

    def discard(self, offset: int, memory: mmap.mmap) -> None:
        """After the next `reserve` the block reads as zeros. Its pages stay committed until `close`."""
        for at in range(0, len(memory), _ZEROS):
            length = min(_ZEROS, len(memory) - at)
            memory[at : at + length] = bytes(length)

    def close(self) -> None:
        while self._sections:
            self._sections.popitem()[1].close()


class SharedFile:
    """See the class of this name for POSIX."""

    def __init__(self, size: int) -> None:
        self.name = f"envherd-{uuid.uuid4().hex}"
        self._size = size

    @staticmethod
    def room() -> int:
        return 1024

    def writable(self) -> mmap.mmap:
        self._section = mmap.mmap(-1, self._size, tagname=self.name)
        return mmap.mmap(-1, self._size, tagname=self.name)

    def write(self, parts: Iterable[bytes | bytearray | memoryview]) -> None:
        with self.writable() as memory:
            for part in parts:
                memory.write(part)

    @staticmethod
    def open(name: str, size: int, kind: type[mmap.mmap]) -> mmap.mmap:
        return kind(-1, size, tagname=name, access=mmap.ACCESS_COPY)
