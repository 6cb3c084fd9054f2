"""The cores and the limits of a Linux or macOS machine."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import resource
import sys
from collections.abc import Callable

from envherd._runtime.system.interface import Limit
from envherd._runtime.system.posix import linux
from envherd._runtime.system.signals import describe_signal

assert sys.platform != "win32"

# The wakeup, and the copy of the memory file's descriptor that `mmap` keeps; see also `ReaperClient.start`.
DESCRIPTORS_PER_WORKER = 2 if linux.AVAILABLE else 3

_AS_ROOT = "`ulimit {} N` as root, or in /etc/security/limits.conf"

yield_core = os.sched_yield
mapped_files = linux.mapped_files
out_of_memory_kills = linux.out_of_memory_kills
CAN_SNAPSHOT = linux.AVAILABLE
IS_X86_64 = os.uname().machine in ("x86_64", "amd64")
HAS_EVENTFD = linux.AVAILABLE and hasattr(os, "eventfd")


def mapped_addresses() -> list[range]:
    """Where this process has any memory, as far as the system says."""
    return [each.addresses for each in linux.mappings()]


def shared_addresses() -> list[range]:
    """Where this process has memory that it can write and others can see, as far as the system says."""
    return [each.addresses for each in linux.mappings() if each.is_shared]


def has_open(path: str) -> bool:
    """Whether this process has a descriptor for that file, as far as the system says."""
    return linux.AVAILABLE and any(target == path for target, _ in linux.open_files())


def describe_exit(code: int) -> tuple[str, str]:
    """What happened ("was killed by SIGSEGV"), and the likely cause as a sentence."""
    if code >= 0:
        return f"exited with code {code}", "Something called os._exit(), or exit() in native code."
    return describe_signal(-code)


def sleeps() -> int | None:
    """How often this process has given up its core to wait for something, if the system counts that."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw or None


def usable_cores() -> int:
    """The cores that affinity and cgroup quotas leave to this process."""
    cores = len(linux.affinity()) or os.cpu_count() or 1
    quota = linux.cpu_quota()
    return cores if quota is None else max(1, min(cores, math.floor(quota + 0.5)))


def pin(pid: int, place: int, count: int) -> None:
    """Give worker `place` of `count` a core of its own, if there is exactly one core for each."""
    cores = linux.affinity()
    if len(cores) == count:
        linux.set_affinity(pid, [cores[place]])


def way_to_own_core(place: int, count: int) -> Callable[[object], None] | None:
    """In worker `place` of `count`: what moves it to a core of its own, if there is exactly one core for each."""
    from envherd._runtime.system.own_core import OwnCore  # here, because few workers need it

    cores = linux.affinity()
    return OwnCore(cores[place]).go_back if len(cores) == count else None


def _own_threads(limit: int) -> int:
    """What counts against RLIMIT_NPROC; or, where that is far from `limit`, a cheap upper bound."""
    import psutil

    everyone = linux.threads_in_use()
    if everyone is not None and everyone < limit // 4 and limit > 4096:
        return everyone
    found = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
    mine = [info for info in found if info["uids"] and info["uids"].real == os.getuid()]
    return sum(info["num_threads"] or 1 for info in mine) if sys.platform == "linux" else len(mine)


def resource_limits(kind: str) -> list[Limit]:
    """The limits that are set on one `Limit.resource`."""
    import psutil

    def descriptors(limit: int) -> int:
        try:
            return psutil.Process().num_fds()
        except OSError as error:
            return limit if error.errno == errno.EMFILE else 0

    if kind == "reaper's descriptors":  # it raises its soft limit to the hard one
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        limit = Limit("descriptors", "the hard RLIMIT_NOFILE (ulimit -Hn)", hard, 24, _AS_ROOT.format("-n"))
        return [] if hard == resource.RLIM_INFINITY else [limit]
    limits = list(linux.cgroup_limits(kind))
    if kind == "memory":
        machine = psutil.virtual_memory()
        used = machine.total - machine.available
        return [*limits, Limit(kind, "the machine's memory", machine.total, used, "")]
    rlimits: dict[str, tuple[str, str, Callable[[int], int]]] = {
        "processes": ("RLIMIT_NPROC", "-u", _own_threads),
        "descriptors": ("RLIMIT_NOFILE", "-n", descriptors),
        "address space": ("RLIMIT_AS", "-v", lambda _: psutil.Process().memory_info().vms),
        "file size": ("RLIMIT_FSIZE", "-f", lambda _: 0),
    }
    name, flag, usage = rlimits[kind]
    soft, hard = resource.getrlimit(getattr(resource, name))
    if soft != resource.RLIM_INFINITY and not (kind == "processes" and os.getuid() == 0):
        remedy = f"`ulimit {flag} {'unlimited' if hard == resource.RLIM_INFINITY else 'hard'}`"
        if soft == hard:
            remedy = _AS_ROOT.format(flag)
        limits.append(Limit(kind, f"{name} (ulimit {flag})", soft, usage(soft), remedy))
    return limits


def raise_descriptor_limit() -> None:
    with contextlib.suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def is_runnable(pid: int) -> bool:
    """Whether a process has a core or waits for one. Only Linux tells that from sleeping: elsewhere it is False."""
    import psutil

    try:
        return linux.AVAILABLE and psutil.Process(pid).status() == psutil.STATUS_RUNNING
    except psutil.Error:
        return False


def descendants(pid: int) -> list[int]:
    import psutil

    children = linux.children(pid)
    if children is None:
        return [each.pid for each in psutil.Process(pid).children(recursive=True)]
    return [each for child in children for each in (child, *descendants(child))]
