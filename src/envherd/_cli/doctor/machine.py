"""What this machine allows, and whether workers really start on it."""

from __future__ import annotations

import bisect
import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
from time import perf_counter

import psutil

from envherd._cli.finding import Finding, counted
from envherd._cli.sandbox import SandboxError
from envherd._runtime import system
from envherd._runtime.backends.local.environment import THREAD_VARIABLES
from envherd._runtime.ipc import channel
from envherd._runtime.ipc.memory import Allocator
from envherd._runtime.supervision.group import RING_SIZE
from envherd._runtime.system import limits
from envherd._vector.make import make_vec
from envherd.errors import ResourceLimitError

_MB = 1 << 20
_SHARED_BYTES = 64 * _MB
_MAX_WORKERS = 10_000
_PACKAGES = (
    *("envherd", "gymnasium", "numpy", "cloudpickle", "psutil", "torch", "stable-baselines3", "pettingzoo"),
    *("ale-py", "mujoco", "ray", "mlagents-envs", "mpi4py", "gym", "tensorflow", "jax"),
)


def software() -> list[Finding]:
    versions = []
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name}=={importlib.metadata.version(name)}")
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return [
        Finding("system", "ok", f"{python} on {platform.system()} {platform.release()}, {platform.machine()}."),
        Finding("packages", "ok", " ".join(versions)),
    ]


def cores() -> Finding:
    usable = system.machine.usable_cores()
    present = os.cpu_count() or 1
    why = " Affinity or a cgroup's quota withholds the rest." if usable < present else ""
    return Finding("cores", "ok", f"{usable} usable of {present}.{why}")


def thread_variables() -> Finding:
    """A value is shown only if it is a count: anything else might be private."""
    given = {name: os.environ[name].strip() for name in THREAD_VARIABLES if name in os.environ}
    if not given:
        return Finding("threads", "ok", "No thread variable is set, so each worker gets one thread.")
    shown = ", ".join(
        f"{name}={value if re.fullmatch(r'[0-9,]{1,5}', value) else '(no count)'}" for name, value in given.items()
    )
    if loose := [name for name, value in given.items() if value != "1"]:
        text = f"{shown}. This wins over threads_per_worker, and each worker may start that many threads."
        return Finding("threads", "warning", text, f"Unset {', '.join(loose)}, unless each env needs them.")
    return Finding("threads", "ok", f"{shown}.")


def ceilings() -> Finding:
    lines = [
        f"{limit.name}: {limits.amount(resource, limit.value)}, {max(0, limit.room) / max(1, limit.value):.0%} free."
        for resource in ("descriptors", "processes", "memory", "address space", "file size")
        for limit in system.machine.resource_limits(resource)
    ]
    return Finding("limits", "ok", "\n".join(line[0].upper() + line[1:] for line in dict.fromkeys(lines)))


def _refusal(count: int, bytes_each: int) -> ResourceLimitError | None:
    try:
        limits.check_start(count, True, True, channel.memory_size(RING_SIZE))
        limits.check_growth(count, bytes_each)
    except ResourceLimitError as error:
        return error
    return None


def room(workers: int, bytes_each: int) -> Finding:
    """How many workers the checks that the runtime makes before a start would let through."""
    most = bisect.bisect(range(1, _MAX_WORKERS + 1), False, key=lambda count: bool(_refusal(count, bytes_each)))
    text = f"{'At least' if most == _MAX_WORKERS else 'About'} {counted(most, 'worker')} would fit, with a small env."
    if refusal := _refusal(workers, bytes_each):
        return Finding("room", "fault", text, str(refusal))
    return Finding("room", "ok", text)


def shared_memory() -> Finding:
    try:
        allocator = Allocator()
        with contextlib.closing(allocator.file):
            allocator.allocate(_SHARED_BYTES)[1].close()
    except (ResourceLimitError, OSError) as error:
        return Finding("sharing", "warning", f"{_SHARED_BYTES // _MB} MB of shared memory cannot be had.", str(error))
    text = f"{_SHARED_BYTES // _MB} MB of shared memory was claimed and given back."
    with contextlib.suppress(OSError):
        text += f" /dev/shm has {shutil.disk_usage('/dev/shm').free // _MB:,} MB free."
    return Finding("sharing", "ok", text)


def _private_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().uss)
    except (psutil.AccessDenied, OSError):
        return int(process.memory_info().rss)


def start_and_stop(workers: int) -> tuple[Finding, int]:
    """Also returns the memory that a worker has to itself; 0 if none ran."""
    fix = "Try fewer workers with --workers. If one fails too, put this output into a bug report."
    try:
        began = perf_counter()
        with make_vec("CartPole-v1", workers, num_workers=workers, warn_after=None, timeout=60) as envs:
            started = perf_counter() - began
            envs.reset(seed=0)
            for _ in range(10):
                envs.step(envs.action_space.sample())
            processes = [psutil.Process(row.pid) for row in envs.stats()]
            private = _private_bytes(processes[-1])
            began = perf_counter()
    except ResourceLimitError as error:
        return Finding("workers", "fault", f"{counted(workers, 'worker')} did not start.", str(error)), 0
    except Exception as error:
        failed = SandboxError(error)
        return Finding("workers", "fault", f"A worker with CartPole {failed.what}", fix, failed.evidence), 0
    if left := sum(process.is_running() for process in processes):
        return Finding("workers", "fault", f"{left} of {workers} were still there after close.", fix), private
    text = f"{workers} started in {started:.2f} s, stepped CartPole, and closed in {perf_counter() - began:.2f} s."
    return Finding("workers", "ok", text), private
