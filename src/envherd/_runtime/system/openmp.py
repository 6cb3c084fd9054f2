"""Keeps the caller's OpenMP threads from spinning on the cores that its workers need.

After each parallel region a thread of OpenMP's spins for milliseconds. The number of threads must stay as it is, for
it changes the user's numbers, so only the waiting is changed, and only while local workers are open.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from envherd._runtime.system import limits, omp_runtimes

# A user who has set one of these has chosen how to wait.
_POLICIES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "KMP_LIBRARY")
# Workers that rest for this many seconds are waiting for a learning phase, which spinning makes faster.
_REST = 0.05

# By thread: how many modules there were at its last `hold`. An entry that is missing or out of date calls for another.
_held_at: dict[int, int] = {}

_lock = threading.RLock()
_holders: dict[object, Callable[[], object]] = {}
_teams: dict[str, _Team] = {}


class _Team(NamedTuple):
    """Idle threads of libgomp's. They last until `finished` is set."""

    thread: threading.Thread
    finished: threading.Event


class _BlockTimes(threading.local):
    """LLVM's and Intel's runtimes keep a block time for each thread, which no other thread can read or set."""

    def __init__(self) -> None:
        self._before: dict[str, tuple[Any, int]] = {}

    def shorten(self, library: Any, path: str) -> None:
        self._before.setdefault(path, (library, library.kmp_get_blocktime()))
        library.kmp_set_blocktime(0)

    def restore(self) -> None:
        while self._before:
            library, milliseconds = self._before.popitem()[1]
            library.kmp_set_blocktime(milliseconds)


_block_times = _BlockTimes()


def is_held() -> bool:
    """Whether this thread's last `hold` still covers every runtime. It is cheap enough to ask at each step."""
    return _held_at.get(get_ident()) == len(sys.modules)


def hold(holder: object, activity: Callable[[], object]) -> None:
    """Shorten the waiting of each loaded runtime. Call it on each thread that computes.

    `activity` may be called from any thread. While it returns the same, the holder's workers are at rest.
    """
    with _lock:
        _holders[holder] = activity
        if not any(name in os.environ for name in _POLICIES):
            for path, library in omp_runtimes.loaded().items():
                if hasattr(library, "kmp_set_blocktime"):
                    _block_times.shorten(library, path)
                elif hasattr(library, "GOMP_parallel") and (path not in _teams or _teams[path].finished.is_set()):
                    _park_team(library, path)
        _held_at[get_ident()] = len(sys.modules)


def release(holder: object) -> None:
    """After the last holder, put back the waiting, as far as this thread can."""
    with _lock:
        if _holders.pop(holder, None) is not None:
            _held_at.clear()
        if _holders:
            return
        _block_times.restore()
        while _teams:
            team = _teams.popitem()[1]
            team.finished.set()
            if team.thread is not threading.current_thread():
                team.thread.join()


def _park_team(library: Any, path: str) -> None:
    """libgomp spins only briefly while it manages more threads than there are CPUs. An idle team brings that about."""
    size = library.omp_get_num_procs() + 1
    limit = limits.tightest("processes")
    if limit is not None and limit.room < 2 * size + 16:  # libgomp exits if it cannot start a thread
        return
    parked = threading.Event()
    finished = threading.Event()

    def park() -> None:
        library.GOMP_parallel(ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p), None, size, 0)
        parked.set()
        before = None
        while (now := [activity() for activity in list(_holders.values())]) != before and not finished.wait(_REST):
            before = now
        finished.set()
        _held_at.clear()  # the team ends with this thread

    thread = threading.Thread(target=park, name="envherd-openmp", daemon=True)
    _teams[path] = _Team(thread, finished)
    thread.start()
    parked.wait()


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _held_at.clear()
    _holders.clear()
    _teams.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
