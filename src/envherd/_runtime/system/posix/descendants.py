"""Finds and kills what workers started, also when it left their process group."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Collection, Iterable

import psutil

from envherd._runtime.system.posix import linux

assert sys.platform != "win32"


def signal_group(pid: int, number: int) -> None:
    """Signal the process group that a worker leads."""
    with contextlib.suppress(OSError):
        os.killpg(pid, number)


def kill_marked(
    marker: str,
    process_id: int | None,
    among_children: bool,
    mapped: tuple[int, int] | None = None,
    spared: Collection[int | None] = (),
) -> list[int]:
    """Kill each process whose variable `marker` names worker `process_id` (None: any), and its descendants.

    Workers set that variable, so whatever they start inherits it. A child that was forked without exec does not show
    it, but still has the worker's channel `mapped`: that is the memory's inode, and the offset. `among_children`
    spares the search of the whole machine, for a process that adopts orphans. Returns the pids.
    """
    marked = []
    for process in psutil.Process().children() if among_children else psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, SystemError):  # macOS raises the last for a process that ends
            if process.pid in spared:
                continue
            value = process.environ().get(marker)
            named = value is not None and (process_id is None or value == str(process_id))
            if named or (mapped and any((each.file[1], each.offset) == mapped for each in linux.mappings(process.pid))):
                marked += [process, *process.children(recursive=True)]
    _kill(marked)
    return [process.pid for process in marked]


def is_running(pid: int) -> bool:
    """Whether a process may still hold anything. A zombie whose other threads have yet to end does."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def kill_children(spared: int | None = None) -> None:
    """Kill every descendant of this process, except the one whose pid is `spared`."""
    _kill(process for process in psutil.Process().children(recursive=True) if process.pid != spared)


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
