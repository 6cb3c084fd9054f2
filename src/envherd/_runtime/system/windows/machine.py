"""The cores and the limits of a Windows machine."""

from __future__ import annotations

import ctypes
import os
import sys
import sysconfig
from collections.abc import Callable

from envherd._runtime.system.interface import Limit
from envherd._runtime.system.windows import api, launcher

assert sys.platform == "win32"

# The caller's end of the wakeup. Handles have no limit that matters.
DESCRIPTORS_PER_WORKER = 1
_PROCESSOR_GROUP = 64
CAN_SNAPSHOT = False
HAS_EVENTFD = False
# Not `platform.machine()`, which would have each worker start cmd.exe.
IS_X86_64 = sysconfig.get_platform() == "win-amd64"

# Not `api`'s instance, which saves the last error at every call: this is called in the hottest loops.
yield_core = ctypes.WinDLL("kernel32").SwitchToThread


def mapped_addresses() -> list[range]:
    return []


def shared_addresses() -> list[range]:
    return []


def mapped_files() -> set[str]:
    return set()


def has_open(path: str) -> bool:
    return False


def sleeps() -> int | None:
    """Windows does not tell a wait from a turn that was taken away."""
    return None


def usable_cores() -> int:
    """The cores that affinity leaves to this process."""
    import psutil

    cores = os.cpu_count() or 1
    # On a larger machine an affinity mask describes just one group of its processors.
    return len(psutil.Process().cpu_affinity()) if cores <= _PROCESSOR_GROUP else cores


def pin(pid: int, place: int, count: int) -> None:
    """Workers are not pinned here."""


def way_to_own_core(place: int, count: int) -> Callable[[object], None] | None:
    """Windows chooses the cores."""
    return None


def out_of_memory_kills() -> int:
    """Windows refuses memory, and kills nothing for it."""
    return 0


def resource_limits(kind: str) -> list[Limit]:
    """The limits that are set on one `Limit.resource`."""
    if kind == "descriptors":
        name = "what one group can wait on under Windows"
        return [Limit(kind, name, launcher.MAX_SOCKETS, launcher.OTHER_SOCKETS, "")]
    if kind not in ("memory", "address space"):
        return []
    status = api.MemoryStatus(size=ctypes.sizeof(api.MemoryStatus))
    api.GetMemoryStatus(ctypes.byref(status))
    (total, available) = status.physical
    committed = status.commit_limit - status.commit_left
    commit = Limit(kind, "Windows' commit limit", status.commit_limit, committed, "a larger paging file")
    return [commit, Limit(kind, "the machine's memory", total, total - available, "")] if kind == "memory" else [commit]


def is_runnable(pid: int) -> bool:
    return False


def descendants(pid: int) -> list[int]:
    import psutil

    return [each.pid for each in psutil.Process(pid).children(recursive=True)]
