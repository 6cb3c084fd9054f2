"""A progress bar of one line, which reads the same in a terminal and in a notebook."""

from __future__ import annotations

import sys
from time import monotonic

_WIDTH = 30
_INTERVAL = 0.2


class ProgressBar:
    def __init__(self, total: int) -> None:
        self._total = total
        self._began = self._due = monotonic()
        self._done = -1

    def update(self, done: int) -> None:
        now = monotonic()
        if done != self._done and (now >= self._due or done == self._total):
            self._done = done
            self._due = now + _INTERVAL
            bar = "#" * (_WIDTH * done // self._total)
            seconds = now - self._began
            left = f", {seconds / done * (self._total - done):,.0f} s left" if 0 < done < self._total else ""
            line = f"[{bar:<{_WIDTH}}] {done:,}/{self._total:,} episodes, {seconds:,.0f} s{left}"
            print(f"\r{line:<79}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        print(file=sys.stderr, flush=True)
