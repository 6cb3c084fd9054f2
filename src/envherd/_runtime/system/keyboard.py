"""The terminal's keyboard."""

from __future__ import annotations

import contextlib
import io
import os
import select
import sys
from collections.abc import Callable, Iterator


def is_attached() -> bool:
    """Whether stdin is a terminal."""
    if sys.stdin is None or sys.stdin.closed or not sys.stdin.isatty():
        return False
    # Windows calls NUL a terminal too, but Python opens a real console with a class of its own.
    raw = getattr(getattr(sys.stdin, "buffer", None), "raw", None)
    return os.name != "nt" or not isinstance(raw, io.FileIO)


@contextlib.contextmanager
def single_keys() -> Iterator[Callable[[float], str]]:
    """Yields a function that waits so many seconds for a key, and returns nothing if none comes."""
    if sys.platform == "win32":
        raise OSError("single keys are not read on Windows")
    import termios
    import tty

    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield (
            lambda seconds: (
                (os.read(0, 3).decode(errors="ignore") or "q") if select.select([0], [], [], seconds)[0] else ""
            )
        )
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
