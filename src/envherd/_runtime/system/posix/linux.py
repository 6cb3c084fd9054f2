"""What Linux offers beyond POSIX. Everything here has a fallback, for when `AVAILABLE` is false."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from envherd._runtime.system import omp_runtimes
from envherd._runtime.system.interface import Limit

assert sys.platform != "win32"

AVAILABLE = sys.platform == "linux" and "ENVHERD_PORTABLE" not in os.environ

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MAP_FIXED = 0x10
_UNLIMITED = 1 << 60


@functools.cache
def libc() -> Any:
    """Loaded once, so that a fork server's workers share it."""
    return ctypes.CDLL(None)


def _prctl(option: int, value: int) -> bool:
    return AVAILABLE and bool(libc().prctl(option, ctypes.c_ulong(value), 0, 0, 0) == 0)


def adopt_orphans() -> bool:
    """Become the parent of every descendant that loses its own. False if that cannot be had."""
    return _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Safe only because our parents have one thread: the signal comes when the starting thread ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def affinity() -> list[int]:
    """The cores that this process may run on; empty if that is unknown."""
    if sys.platform == "linux" and AVAILABLE:
        return sorted(omp_runtimes.cores_before_binding(os.sched_getaffinity(0)))
    return []


def set_affinity(pid: int, cores: list[int]) -> None:
    """Keep a process's main thread, and what that starts, on these cores, if that is allowed."""
    if sys.platform == "linux" and AVAILABLE and cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(pid, cores)


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), encoding="utf-8", errors="replace", newline="\n") as file:
            return file.read()
    except OSError:
        return ""


def _number(folder: str, name: str) -> int | None:
    text = _read(folder, name).strip()
    return int(text) if text.isdigit() and int(text) < _UNLIMITED else None


def _field(folder: str, name: str, key: str) -> int:
    rows = (line.split() for line in _read(folder, name).splitlines())
    return next((int(row[1]) for row in rows if row[0] == key), 0)


def _unescaped(path: str) -> str:
    """In mountinfo, a path's spaces, tabs, newlines and backslashes are each a backslash and three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _cgroups(controller: str) -> Iterator[str]:
    """The folders of this process's cgroup and its ancestors, version 1 and 2."""
    if not AVAILABLE:
        return
    # Only at newlines and spaces: a path may hold other characters at which `splitlines` and `split` would cut.
    memberships = [line.split(":", 2)[1:] for line in _read("/proc/self/cgroup").split("\n") if line]
    for mount in filter(None, _read("/proc/self/mountinfo").split("\n")):
        fields = mount.split(" ")
        kind = fields[fields.index("-") + 1]
        root = _unescaped(fields[3]).rstrip("/")
        top = _unescaped(fields[4])
        if kind != "cgroup2" and not (kind == "cgroup" and controller in fields[-1].split(",")):
            continue
        for controllers, path in memberships:
            if ("" if kind == "cgroup2" else controller) in controllers.split(","):
                parts = path.removeprefix(root).strip("/").split("/")
                folders = (os.path.join(top, *parts[:depth]) for depth in range(len(parts), -1, -1))
                yield from dict.fromkeys(map(os.path.normpath, folders))


def cpu_quota() -> float | None:
    """The cores' worth of time that cgroups allow."""
    quotas = []
    for folder in _cgroups("cpu"):
        words = _read(folder, "cpu.max").split() or [
            _read(folder, name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def cgroup_limits(resource: str) -> Iterator[Limit]:
    """The cgroup limits on "processes" or "memory"."""
    if resource == "processes":
        for folder in _cgroups("pids"):
            if (value := _number(folder, "pids.max")) is not None:
                remedy = "`docker run --pids-limit`, or `systemctl set-property UNIT TasksMax=`"
                used = _number(folder, "pids.current") or 0
                yield Limit(resource, "the cgroup's pids.max", value, used, remedy)
    if resource == "memory":
        for folder in _cgroups("memory"):
            for name, usage, prefix in (
                ("memory.max", "memory.current", ""),
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            ):
                if (value := _number(folder, name)) is not None:
                    cache = sum(
                        _field(folder, "memory.stat", f"{prefix}{kind}_file") for kind in ("active", "inactive")
                    )
                    used = (
                        (_number(folder, usage) or 0)
                        - cache
                        - _field(folder, "memory.stat", "slab_reclaimable")
                        - swap_room(folder)
                    )
                    yield Limit(
                        resource, f"the cgroup's {name}", value, used, "`docker run --memory`, or `sbatch --mem`"
                    )


def out_of_memory_kills() -> int:
    """A count that rises when the kernel kills a process of our cgroup for want of memory."""
    for folder in _cgroups("memory"):
        for name in ("memory.events", "memory.oom_control"):
            if _read(folder, name):
                return _field(folder, name, "oom_kill")
    return 0


def threads_in_use() -> int | None:
    """The number of threads on the whole machine."""
    words = _read("/proc/loadavg").split() if AVAILABLE else []
    return int(words[3].partition("/")[2]) if words else None


def open_files() -> set[tuple[str, str]]:
    """What each of this process's descriptors leads to, and its number."""
    files = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files.add((os.readlink(f"/proc/self/fd/{name}"), name))
    return files


def fork_hazard(files_before: set[tuple[str, str]]) -> str | None:
    """Why this process must not be forked, if there is a reason.

    CUDA, GL and gRPC state all show as a thread, or as a descriptor for a device or a socket.
    """
    if len(os.listdir("/proc/self/task")) > 1:
        return "an import started a thread"
    # OpenSSL 1.1 keeps /dev/urandom open, which has no state to share.
    if opened := {file for file in open_files() - files_before if file[0] != "/dev/urandom"}:
        return f"an import opened {min(opened)[0]}"
    return None


class MappedRange(NamedTuple):
    """`file` is the device and the inode of what lies behind it. If it `is_shared`, others see what is written."""

    addresses: range
    is_shared: bool
    offset: int
    file: tuple[int, int]


def mappings(pid: int | str = "self", containing: str = "") -> Iterator[MappedRange]:
    """A process's memory maps. It may have thousands, so `containing` saves the parsing of lines without that text."""
    for line in _read(f"/proc/{pid}/maps").splitlines() if AVAILABLE else ():
        if containing in line:
            span, modes, offset, device, inode = line.split()[:5]
            start, end = (int(each, 16) for each in span.split("-"))
            major, minor = (int(each, 16) for each in device.split(":"))
            file = os.makedev(major, minor), int(inode)
            yield MappedRange(range(start, end), modes[1::2] == "ws", int(offset, 16), file)


def map_privately(addresses: range, descriptor: int = -1, offset: int = 0) -> None:
    """Put pages of this process's own at these addresses: a file's, or without one, blank pages. Any POSIX can."""
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
    where = ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses))
    if libc().mmap(*where, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, ctypes.c_long(offset)) == -1:
        raise MemoryError(f"a copy cannot have {len(addresses):,} bytes of shared memory to itself")


def command_line(pid: int) -> str:
    return _read(f"/proc/{pid}/cmdline").replace("\0", " ").strip()


def threads(pid: int | str) -> Iterator[tuple[int, str]]:
    """The id and the name of each of a process's threads."""
    for each in os.listdir(f"/proc/{pid}/task"):
        yield int(each), _read(f"/proc/{pid}/task/{each}/comm").strip()


def mapped_files() -> set[str]:
    """The libraries and other files that this process has mapped, as far as the system says."""
    lines = _read("/proc/self/maps").splitlines() if AVAILABLE else ()
    return {line[line.index("/") :] for line in lines if "/" in line}


def handled_signals(pid: int) -> list[int] | None:
    """The signals that a process catches or ignores; None if that is unknown."""
    rows = (line.split() for line in _read(f"/proc/{pid}/status").splitlines() if AVAILABLE)
    masks = [int(row[1], 16) for row in rows if row[0] in ("SigCgt:", "SigIgn:")]
    return [number for number in range(1, 65) if any(mask >> number - 1 & 1 for mask in masks)] if masks else None


def thread_named(pid: int, name: str) -> int | None:
    """The id of a process's thread, unless its main thread is running."""
    if not AVAILABLE or _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[:1] == ["R"]:
        return None
    with contextlib.suppress(OSError):
        return next((number for number, each in threads(pid) if each == name), None)
    return None


def swap_room(folder: str) -> int:
    """How much more a cgroup may move to swap."""
    free = next(
        (int(row.split()[1]) << 10 for row in _read("/proc/meminfo").splitlines() if row.startswith("SwapFree")), 0
    )
    if (allowed := _number(folder, "memory.swap.max")) is not None:
        return max(0, min(free, allowed - (_number(folder, "memory.swap.current") or 0)))
    both = _number(folder, "memory.memsw.limit_in_bytes")
    memory = _number(folder, "memory.limit_in_bytes")
    return free if both is None or memory is None else max(0, min(free, both - memory))


def children(pid: int) -> list[int] | None:
    """Many times as fast as a search of all processes. None where the kernel does not list them."""
    if not AVAILABLE or not os.path.exists("/proc/thread-self/children"):
        return None
    with contextlib.suppress(OSError):
        return [
            int(each)
            for task in os.listdir(f"/proc/{pid}/task")
            for each in _read(f"/proc/{pid}/task/{task}/children").split()
        ]
    return []
