"""The platform interface on Linux and macOS."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import json
import math
import mmap
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable

from envherd._runtime.system import linux
from envherd._runtime.system.interface import Launcher, Limit, OutputSink, WorkerEnds
from envherd._runtime.system.signals import describe_signal

if sys.platform == "win32":  # also tells type checkers
    raise ImportError("POSIX only")

# Ignored by default, so it is harmless to a worker that has not yet set its handler.
STACK_SIGNAL = signal.SIGURG
# The bell, and the copy of the memory file's descriptor that `mmap` keeps; see also `KeeperClient.start`.
DESCRIPTORS_PER_WORKER = 2 if linux.AVAILABLE else 3

_AS_ROOT = "`ulimit {} N` as root, or in /etc/security/limits.conf"

yield_core = os.sched_yield
out_of_memory_kills = linux.out_of_memory_kills


class MemoryFile:
    """One nameless file from which a group's shared memory is cut."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls) -> MemoryFile:
        if sys.platform == "linux" and linux.AVAILABLE and hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                return cls(os.memfd_create("envherd"))
        import tempfile

        with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
            return cls(os.dup(file.fileno()))

    def reserve(self, offset: int, size: int) -> None:
        """Claim the pages now. A shortage is an OSError here, and not SIGBUS later."""
        if sys.platform == "linux" and linux.AVAILABLE:
            os.posix_fallocate(self.descriptor, offset, size)
            return
        zeros, end = memoryview(bytes(min(size, 1 << 20))), offset + size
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


def launch(
    command: list[str],
    variables: dict[str, str],
    memory: MemoryFile,
    preload: list[str] | None,
    sink: OutputSink,
) -> Launcher:
    """Prepare to start workers. They are forked with `preload` imported, if it is given and that is safe."""
    from envherd._runtime.system.keeper_client import KeeperClient

    return KeeperClient(command, variables, memory.descriptor, preload if linux.AVAILABLE else None, sink)


def attach(ticket: str) -> WorkerEnds:
    """In a new worker: pick up what the keeper left for it."""
    (offset, size, ring_size), descriptors = json.loads(ticket)
    memory, bell, log, stack = descriptors
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    linux.die_with_parent()
    report_stacks(stack)
    return WorkerEnds(MemoryFile(memory), offset, size, ring_size, socket.socket(fileno=bell), log)


def report_stacks(descriptor: int) -> None:
    """Write the Python stack on a fatal signal, and on request. Neither needs the GIL."""
    faulthandler.enable(descriptor)
    faulthandler.register(STACK_SIGNAL, descriptor)


def on_interrupt(handler: Callable[[], None]) -> None:
    """In a worker: run `handler` in the main thread when the launcher interrupts it."""
    signal.signal(signal.SIGINT, lambda *_: handler())


def describe_exit(code: int) -> tuple[str, str]:
    """What happened ("was killed by SIGSEGV"), and the likely cause as a sentence."""
    if code >= 0:
        return f"exited with code {code}", "Something called os._exit(), or exit() in native code."
    return describe_signal(-code)


def usable_cores() -> int:
    """The cores that affinity and cgroup quotas leave to this process."""
    cores = len(linux.affinity()) or os.cpu_count() or 1
    quota = linux.cpu_quota()
    return cores if quota is None else max(1, min(cores, math.floor(quota + 0.5)))


def pin(pid: int, place: int, count: int) -> None:
    """Give worker `place` of `count` a core of its own, if there is exactly one core for each."""
    cores = linux.affinity()
    if len(cores) == count:
        linux.pin(pid, cores[place])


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

    if kind == "keeper's descriptors":  # it raises its soft limit to the hard one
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
