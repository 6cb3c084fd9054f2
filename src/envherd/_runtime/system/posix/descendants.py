"""Finds and kills what workers started, also when it left their process group."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterable

import psutil

assert sys.platform != "win32"


def signal_group(pid: int, number: int) -> None:
    """Signal the process group that a worker leads."""
    with contextlib.suppress(OSError):
        os.killpg(pid, number)


def kill_marked(marker: str, process_id: int | None, among_children: bool) -> None:
    """Kill each process whose variable `marker` names worker `process_id` (None: any), and its descendants.

    Workers set that variable, so whatever they start inherits it. `among_children` spares the search
    of the whole machine, for a process that adopts orphans.
    """
    marked = []
    for process in psutil.Process().children() if among_children else psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            value = process.environ().get(marker)
            if value is not None and (process_id is None or value == str(process_id)):
                marked += [process, *process.children(recursive=True)]
    _kill(marked)


def kill_children() -> None:
    """Kill every descendant of this process."""
    _kill(psutil.Process().children(recursive=True))


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
