"""What a fork would share with this process or lack: descriptors, shared memory, children and native threads."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import stat
import sys
import threading
from collections.abc import Iterator

assert sys.platform == "linux"

from envherd._runtime.system import memfd
from envherd._runtime.system.interface import OpenFile, Outside
from envherd._runtime.system.posix import linux, machine, worker
from envherd._runtime.system.posix.launching import descriptors

# A file that is read as well as written is copied into memory for each fork, up to this size.
MAX_COPIED = 16 << 20
_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_GPU_DEVICES = ("/dev/nvidia", "/dev/dri/", "/dev/dxg", "/dev/kfd")
_STDERR = 2


def private_file(path: str | None = None) -> int:
    """A descriptor for a file in memory, which begins as a copy of the one at `path`."""
    descriptor = memfd.create("envherd-private")
    if path is not None:
        with open(path, "rb") as original, open(descriptor, "wb", closefd=False) as copy:
            copy.write(original.read())
    return descriptor


class Holdings:
    """As they are now. The worker's own descriptors, and the memory that it shares with the caller, are left out.

    Attributes:
        outside: what no fork can have a copy of.
    """

    def __init__(self) -> None:
        self.outside = [*_children(), *_native_threads()]
        self._cut: list[OpenFile] = []
        self._read: dict[OpenFile, int] = {}
        self._written: dict[OpenFile, int] = {}
        self._by_inode: dict[tuple[int, int], int] = {}
        own = {(each.device, each.inode) for each in worker.own_files}
        for target, number in linux.open_files():
            with contextlib.suppress(OSError):  # that of the listing itself is closed by now
                file = OpenFile.at(int(number))
                if file.number > _STDERR and (file.device, file.inode) not in own:
                    self._add(file, target)
        self._shared = [each for each in linux.mappings(containing=" rw-s ") if each.file not in own]

    def _add(self, file: OpenFile, target: str) -> None:
        flags = fcntl.fcntl(file.number, fcntl.F_GETFL)
        kind = os.fstat(file.number).st_mode
        if flags & os.O_PATH or stat.S_ISDIR(kind) or target in _STATELESS_DEVICES:
            return
        if stat.S_ISREG(kind) and not target.startswith("anon_inode:"):
            table = self._read if flags & os.O_ACCMODE == os.O_RDONLY else self._written
            table[file] = os.lseek(file.number, 0, os.SEEK_CUR)
            if flags & os.O_ACCMODE != os.O_WRONLY:
                self._by_inode[file.device, file.inode] = file.number
            return
        self._cut.append(file)
        if not _leads_nowhere(file.number, target):
            is_connection = stat.S_ISSOCK(kind) or stat.S_ISFIFO(kind)
            what = "connection" if is_connection else "GPU" if target.startswith(_GPU_DEVICES) else "device"
            self.outside.append(Outside(what, target, file.number, file in worker.inherited_files))

    def make_private(self) -> None:
        """In a fork: from now on, nothing that it does to these reaches another process."""
        for addresses, _, offset, inode in self._shared:
            if inode in self._by_inode:  # its pages are then copied only as they are written
                linux.map_privately(addresses, self._by_inode[inode], offset)
            else:
                contents = ctypes.string_at(addresses.start, len(addresses))
                linux.map_privately(addresses)
                ctypes.memmove(addresses.start, contents, len(contents))
        for file, position in self._written.items():
            self._redirect(file, position)
        descriptors.reopen(self._read)
        descriptors.let_go(self._cut)

    def _redirect(self, file: OpenFile, position: int) -> None:
        path = f"/proc/self/fd/{file.number}"
        flags = fcntl.fcntl(file.number, fcntl.F_GETFL)
        if flags & os.O_ACCMODE == os.O_WRONLY:
            own = private_file()
        elif os.fstat(file.number).st_size <= MAX_COPIED:
            own = private_file(path)
        else:
            own = os.open(path, os.O_RDONLY)  # so a write to it is an error
        fcntl.fcntl(own, fcntl.F_SETFL, flags & os.O_APPEND)
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, file.number, inheritable=False)
        os.close(own)


def _leads_nowhere(number: int, target: str) -> bool:
    """True of an epoll and its like, of this process's output, and of the socket on which SDL hears of joysticks."""
    if target.startswith("socket:"):
        # By its protocol's name, for a `socket` object on it could make it non-blocking for the env too.
        with contextlib.suppress(OSError):
            return os.getxattr(f"/proc/self/fd/{number}", "system.sockprotoname").startswith(b"NETLINK")
    return target.startswith("anon_inode:") or any(os.path.sameopenfile(number, output) for output in (1, _STDERR))


def _children() -> Iterator[Outside]:
    for pid in machine.descendants(os.getpid()):
        if command := linux.command_line(pid):  # one that has ended has none
            yield Outside("child process", f"pid {pid}, {command:.80}", pid)


def _native_threads() -> Iterator[Outside]:
    pythons = {thread.native_id for thread in threading.enumerate()}
    for number, name in linux.threads("self"):
        if number not in pythons and number != os.getpid() and name != worker.STACK_THREAD:
            yield Outside("native thread", name, number)
