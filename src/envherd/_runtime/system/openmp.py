"""Keeps the caller's OpenMP threads from spinning on the cores that its workers need.

After each parallel region a thread of OpenMP's spins for milliseconds. The number of threads must stay as it is, for
it changes the user's numbers, so only the waiting is changed, and only while local workers are open.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from envherd._runtime.system import limits

# A user who has set one of these has chosen how to wait.
_POLICIES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "KMP_LIBRARY")
# Workers that rest for this many seconds are waiting for a learning phase, which spinning makes faster.
_REST = 0.05

# How many modules there were at the last `hold`; or -1 if it has lapsed. While it is `len(sys.modules)`, all is well.
held_at = -1

_lock = threading.RLock()
_holders: dict[object, Callable[[], object]] = {}
_block_times: dict[str, tuple[Any, int]] = {}
_teams: dict[str, tuple[threading.Thread, threading.Event]] = {}


@functools.lru_cache(maxsize=1)
def _runtimes(modules: int) -> list[Any]:
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers)


def hold(holder: object, activity: Callable[[], object]) -> None:
    """Shorten the waiting of each loaded runtime. Call it on the thread that computes.

    `activity` may be called from any thread. While it returns the same, the holder's workers are at rest.
    """
    global held_at
    with _lock:
        _holders[holder] = activity
        for runtime in () if any(name in os.environ for name in _POLICIES) else _runtimes(len(sys.modules)):
            library, path = runtime.dynlib, runtime.filepath
            if hasattr(library, "kmp_set_blocktime"):  # LLVM's and Intel's
                _block_times.setdefault(path, (library, library.kmp_get_blocktime()))
                library.kmp_set_blocktime(0)
            elif hasattr(library, "GOMP_parallel") and not (path in _teams and not _teams[path][1].is_set()):
                _park_team(library, path)
        held_at = len(sys.modules)


def release(holder: object) -> None:
    global held_at
    with _lock:
        if _holders.pop(holder, None) is not None:
            held_at = -1
        while _block_times and not _holders:
            library, milliseconds = _block_times.popitem()[1]
            library.kmp_set_blocktime(milliseconds)
        while _teams and not _holders:
            thread, finished = _teams.popitem()[1]
            finished.set()
            if thread is not threading.current_thread():
                thread.join()


def _park_team(library: Any, path: str) -> None:
    """libgomp spins only briefly while it manages more threads than there are CPUs. An idle team brings that about."""
    size, limit = library.omp_get_num_procs() + 1, limits.tightest("processes")
    if limit is not None and limit.room < 2 * size + 16:  # libgomp exits if it cannot start a thread
        return
    parked, finished = threading.Event(), threading.Event()

    def park() -> None:
        global held_at
        library.GOMP_parallel(ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p), None, size, 0)
        parked.set()
        before = None
        while (now := [activity() for activity in list(_holders.values())]) != before and not finished.wait(_REST):
            before = now
        finished.set()
        held_at = -1  # the team ends with this thread

    _teams[path] = threading.Thread(target=park, name="envherd-openmp", daemon=True), finished
    _teams[path][0].start()
    parked.wait()


def _forget() -> None:
    global _lock, held_at
    _lock, held_at = threading.RLock(), -1
    _holders.clear()
    _teams.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
