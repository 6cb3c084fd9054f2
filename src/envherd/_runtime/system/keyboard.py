"""Single key presses from the terminal."""

from __future__ import annotations

import contextlib
import os
import select
import sys
from collections.abc import Callable, Iterator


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
