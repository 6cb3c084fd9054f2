"""Keeps a busy thread from starving the event loop of the GIL.

CPython takes the GIL from a thread only when another has waited 5 ms for it without a break. Each short system call
wakes the waiter and starts that count again, yet is over before the waiter has a core. So a thread that makes many
such calls, as one does that moves a long message, can keep the GIL for 100 ms.
"""

from __future__ import annotations

import time

# In seconds: from one look at the thread's processor time to the next, and a pause.
_INTERVAL = 0.002
_PAUSE = 0.0001
# A thread that computes for less of the time than this has paused by itself.
_BUSY_SHARE = 0.75


class GilPauses:
    """For one thread, which calls `pause_if_busy` between short pieces of work."""

    def __init__(self) -> None:
        self._looked_at = 0.0
        self._computed = 0.0

    def pause_if_busy(self) -> None:
        elapsed = time.perf_counter() - self._looked_at
        if elapsed < _INTERVAL:
            return
        computed = time.thread_time()
        if computed - self._computed > _BUSY_SHARE * elapsed:
            time.sleep(_PAUSE)  # only a real sleep frees both the GIL and the core
        self._computed = computed
        self._looked_at = time.perf_counter()
