"""Looks into this user's other processes, through `/proc`. It needs no port, and leaves nothing behind. Linux only."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

from envherd._runtime.system import memfd

AVAILABLE = memfd.available()


def create(name: str) -> BinaryIO | None:
    """A nameless file that `find` finds. What is written goes to its end, also after a truncation."""
    if sys.platform == "linux" and AVAILABLE:
        with contextlib.suppress(OSError):
            descriptor = memfd.create(name)
            try:
                os.fchmod(descriptor, 0o600)
                return open(f"/proc/self/fd/{descriptor}", "ab", buffering=0)
            finally:
                os.close(descriptor)
    return None


def find(name: str, pid: int | None = None) -> Iterator[tuple[int, int]]:
    """The process and the descriptor of each such file that is this user's."""
    if sys.platform == "linux" and AVAILABLE:
        for each in [pid] if pid else [int(entry) for entry in os.listdir("/proc") if entry.isdigit()]:
            with contextlib.suppress(OSError):
                if pid or os.stat(f"/proc/{each}").st_uid == os.geteuid():
                    yield from ((each, int(fd)) for fd in os.listdir(f"/proc/{each}/fd") if _is_named(each, fd, name))
    else:
        yield from ()


def _is_named(pid: int, descriptor: str, name: str) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith(f"/memfd:{name} ")
    except OSError:
        return False


def open_descriptor(pid: int, descriptor: int, mode: str = "rb") -> BinaryIO:
    return open(f"/proc/{pid}/fd/{descriptor}", mode, buffering=0)  # type: ignore[return-value]
