"""Brings a worker back to a core of its own, without pinning it there.

Linux often leaves two polling workers on one core while the caller polls alone on another, and a step then takes
twice as long. Pinning would end that, but the threads and simulators that an env starts would inherit the one core.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from time import perf_counter

# A move to a core that another program is using can take a whole time slice. The pause keeps such moves to 5%.
_PAUSE_PER_SECOND_MOVING = 20


class OwnCore:
    """Only for Linux."""

    def __init__(self, core: int) -> None:
        self._core = core
        self._present_core = ctypes.PyDLL(None).sched_getcpu  # PyDLL, so that the GIL is kept
        self._paused_until = 0.0

    def go_back(self, _: object = None) -> None:
        """Move this thread to its core, unless it is there, or may no longer run there."""
        if self._present_core() == self._core or (began := perf_counter()) < self._paused_until:
            return
        if sys.platform == "linux" and self._core in (allowed := os.sched_getaffinity(0)):
            with contextlib.suppress(OSError):  # a sandbox may forbid it
                try:
                    os.sched_setaffinity(0, [self._core])
                finally:
                    os.sched_setaffinity(0, allowed)
        now = perf_counter()
        self._paused_until = now + _PAUSE_PER_SECOND_MOVING * (now - began)
