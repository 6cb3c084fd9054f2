"""Compares what workers need with what the system allows, before and during their start.

This is the one place in the runtime that reads a failure's text. After a failed start it looks for the words in which
native libraries report a shortage, since they leave nothing else.
"""

from __future__ import annotations

import errno
import re

from envherd._runtime import system
from envherd._runtime.system.interface import Limit
from envherd.errors import ResourceLimitError

_MB = 1 << 20
# The least private memory that a worker takes before it builds anything.
_FORKED_BYTES = 3 * _MB
_EXECUTED_BYTES = 15 * _MB
# The reaper, the fork server and the output thread; and what they hold open in the caller.
_GROUP_PROCESSES = 3
_GROUP_DESCRIPTORS = 10
_STREAMS = 4  # of each worker, which the reaper reads

# How a shortage reads in a worker's last words.
_SYMPTOMS = {
    "processes": r"can't start new thread|pthread_create|Thread creation failed|Resource temporarily unavailable",
    "descriptors": r"Too many open files",
    "address space": r"MemoryError|Cannot allocate memory|bad_alloc|failed to map segment|Memory allocation",
}


def amount(resource: str, number: int) -> str:
    if resource == "processes":
        return f"{number:,} processes and threads"
    return f"{number:,} descriptors" if resource == "descriptors" else f"{number / _MB:,.1f} MB"


def _error(limit: Limit, need: str) -> ResourceLimitError:
    remedy = f"Raise it with {limit.remedy}, or use" if limit.remedy else "Use"
    return ResourceLimitError(
        f"{need}, but {limit.name} is {amount(limit.resource, limit.value)}, "
        f"with {amount(limit.resource, max(0, limit.room))} to spare. {remedy} fewer workers (num_workers=)."
    )


def tightest(resource: str) -> Limit | None:
    """The limit on `resource` that leaves the least room."""
    return min(system.machine.resource_limits(resource), key=lambda limit: limit.room, default=None)


def _require(resource: str, need: int, who: str) -> None:
    limit = tightest(resource)
    if limit is not None and need > limit.room:
        raise _error(limit, f"{who} at least {amount(limit.resource, need)}")


def check_start(count: int, first: bool, forked: bool, channel_bytes: int) -> None:
    """Raise unless `count` more workers fit. `first` says that their group is new too."""
    who = f"{count} workers need" if count != 1 else "a worker needs"
    _require("descriptors", count * system.machine.DESCRIPTORS_PER_WORKER + (_GROUP_DESCRIPTORS if first else 2), who)
    _require("reaper's descriptors", count * _STREAMS, who)
    _require("processes", count + _GROUP_PROCESSES * first, who)
    _require("memory", count * (channel_bytes + (_FORKED_BYTES if forked else _EXECUTED_BYTES)), who)


def check_growth(count: int, bytes_each: int) -> None:
    """Raise unless there is memory for `count` more workers like one that has started."""
    _require("memory", count * bytes_each, f"{count} more workers of {amount('memory', bytes_each)} each need")


def check_shared_memory(size: int) -> None:
    """Raise unless there is memory for `size` bytes: to claim more would wake the out-of-memory killer."""
    if size >= _MB:
        _require("memory", size, "the workers' shared memory needs")


def shared_memory_refused(size: int, error: OSError) -> ResourceLimitError:
    """The error for a system that would not give `size` bytes of shared memory."""
    need = f"the workers need {amount('memory', size)} more of shared memory"
    resource = {errno.EFBIG: "file size", errno.ENOMEM: "address space", errno.EMFILE: "descriptors"}
    limit = tightest(resource[error.errno]) if error.errno in resource else None
    if limit is not None:
        return _error(limit, need)
    return ResourceLimitError(
        f"{need}, and the system refused: {error}. Free some memory, enlarge /dev/shm "
        "(`docker run --shm-size`, or `mount -o remount,size=N /dev/shm`), or use fewer envs."
    )


def diagnose(words: str, out_of_memory: bool, count: int) -> ResourceLimitError | None:
    """The limit behind a failed start of `count` workers, if what the failure says points to one."""
    for resource, symptom in {**_SYMPTOMS, "memory": ""}.items():
        found = re.search(symptom, words) if symptom else None
        limit = tightest(resource) if found or (resource == "memory" and out_of_memory) else None
        # A generous limit is not to blame for a message that has other causes too.
        if limit is not None and not (resource == "processes" and limit.room > 64 * count + 1024):
            what = f'"{found.group()}"' if found else "the kernel killed one"
            return _error(limit, f"{count} worker{'s' * (count != 1)} ran out of {resource} while starting ({what})")
    return None


def check_memory(size: int, who: str, remedy: str) -> None:
    """Raise unless there is memory for `size` bytes. `who` ends in "need"."""
    limit = tightest("memory")
    if limit is not None and size > limit.room:
        spare = amount("memory", max(0, limit.room))
        raise ResourceLimitError(
            f"{who} at least {amount('memory', size)}, but {limit.name} has {spare} to spare. Use {remedy}."
        )
