"""Shared memory on Linux and macOS."""

from __future__ import annotations

import contextlib
import mmap
import os
import resource
import sys
import weakref
from collections.abc import Iterable

from envherd._runtime.system import memfd
from envherd._runtime.system.posix import linux

assert sys.platform != "win32"


def _fill_standard_descriptors() -> None:
    """A daemon may have closed 0, 1 or 2. One of ours would take that number, and be overwritten or printed into."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class MemoryFile:
    """One nameless file from which a group's shared memory is cut."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls) -> MemoryFile:
        _fill_standard_descriptors()
        with contextlib.suppress(OSError):
            return cls(memfd.create("envherd"))
        import tempfile

        with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
            return cls(os.dup(file.fileno()))

    def reserve(self, offset: int, size: int) -> None:
        """Claim the pages now. A shortage is an OSError here, and not SIGBUS later."""
        if sys.platform == "linux" and linux.AVAILABLE:
            os.posix_fallocate(self.descriptor, offset, size)
            return
        zeros = memoryview(bytes(min(size, 1 << 20)))
        end = offset + size
        length = os.fstat(self.descriptor).st_size
        try:
            while offset < end:
                offset += os.pwrite(self.descriptor, zeros[: end - offset], offset)
        except OSError:
            os.ftruncate(self.descriptor, length)
            raise

    def map(self, offset: int, size: int) -> mmap.mmap:
        return mmap.mmap(self.descriptor, size, offset=offset)

    def discard(self, offset: int, memory: mmap.mmap) -> None:
        """Give a block's pages back. After the next `reserve` it reads as zeros."""
        if sys.platform == "linux" and linux.AVAILABLE:
            try:
                memory.madvise(mmap.MADV_REMOVE)
            except OSError:
                memory[:] = bytes(len(memory))

    def close(self) -> None:
        os.close(self.descriptor)


class SharedFile:
    """Bytes that the caller writes once, and that any worker maps copy-on-write. They last while any of them does.

    Attributes:
        name: what to pass to `open`, for as long as this object lives.
    """

    def __init__(self, size: int) -> None:
        _fill_standard_descriptors()
        self._file = open(memfd.create("envherd-captured"), "r+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self.name = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self._size = size

    @staticmethod
    def room() -> int:
        """How many there may be at once. 0 where workers cannot open their caller's descriptors."""
        if not memfd.available() or os.stat("/proc/self/fd").st_uid != os.geteuid():
            return 0
        return min(1024, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)

    def writable(self) -> mmap.mmap:
        """The caller's map. A shortage is an OSError here, and not SIGBUS later."""
        MemoryFile(self._file.fileno()).reserve(0, self._size)
        return mmap.mmap(self._file.fileno(), self._size)

    def write(self, parts: Iterable[bytes | bytearray | memoryview]) -> None:
        """Fill all of it, in place of `writable`. This takes half the time, for no page is faulted in or zeroed."""
        with open(self._file.fileno(), "wb", closefd=False) as file:
            file.writelines(parts)

    @staticmethod
    def open(name: str, size: int, kind: type[mmap.mmap]) -> mmap.mmap:
        with open(name, "rb") as file:
            return kind(file.fileno(), size, access=mmap.ACCESS_COPY)
