"""What a snapshot does with the descriptors that it has from the program. Linux only."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import stat
import sys
from collections.abc import Iterable

assert sys.platform != "win32"

from envherd._runtime.system.interface import OpenFile


def flush_c_streams() -> None:
    ctypes.CDLL(None).fflush(None)


def let_go(files: Iterable[OpenFile]) -> None:
    """Each number stays taken, for its owner may yet close it. To read or write it is an error."""
    if sys.platform == "linux":
        stand_in = os.open(os.devnull, os.O_PATH)
        for file in files:
            with contextlib.suppress(OSError):
                if OpenFile.at(file.number) == file:  # or it has been closed since, and the number is another's
                    os.dup2(stand_in, file.number, inheritable=False)
        os.close(stand_in)


def read_positions() -> dict[OpenFile, int]:
    """The offset in each regular file where it only says what is read next.

    Where it also says what is overwritten next, processes must go on sharing it.
    """
    positions = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
            access = flags & os.O_ACCMODE
            only_for_reading = access == os.O_RDONLY or (access == os.O_RDWR and flags & os.O_APPEND)
            if only_for_reading and stat.S_ISREG(os.fstat(number).st_mode):
                positions[OpenFile.at(number)] = os.lseek(number, 0, os.SEEK_CUR)
    return positions


def reopen(positions: dict[OpenFile, int]) -> None:
    """Give this process an offset of its own in each of those files."""
    for file, position in positions.items():
        # Without the right to open it again, the shared offset is the best that there is.
        with contextlib.suppress(OSError):
            if OpenFile.at(file.number) == file:
                flags = fcntl.fcntl(file.number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                own = os.open(f"/proc/self/fd/{file.number}", flags)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, file.number, inheritable=os.get_inheritable(file.number))
                os.close(own)
