"""What every launcher does with workers' output: keep its end for reports, and shed what cannot be shown."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from envherd._runtime.system.interface import STACK, STDERR

_TAIL = 4096
_CONSOLE_PATIENCE = 60.0
_MAX_STACK = 1 << 18
_MAX_WAITING = 64 << 20


class Tails:
    """What `faulthandler` has written in one process, and the end of its stderr."""

    def __init__(self) -> None:
        self.stack = b""
        self._stderr = b""

    def note(self, stream: int, data: bytes) -> None:
        if stream == STACK:
            self.stack = (self.stack + data)[-_MAX_STACK:]
        elif stream == STDERR:
            self._stderr = (self._stderr + data)[-_TAIL:]

    def texts(self) -> tuple[str, str]:
        """The stack, and the end of stderr."""
        return self.stack.decode(errors="replace"), self._stderr.decode(errors="replace")


class Overflow:
    """Drops output while too much waits for the console, so that no worker waits for it, and says so afterwards."""

    def __init__(self) -> None:
        self._dropped = 0

    def admit(self, stream: int, data: bytes, waiting: int) -> Iterator[tuple[int, bytes]]:
        """The pieces to pass on in place of this one, when `waiting` bytes are still on their way."""
        if data and waiting > _MAX_WAITING:
            self._dropped += len(data)
            return
        if self._dropped:
            notice = f"\nenvherd: dropped {self._dropped:,} bytes of output that the console could not keep up with\n"
            self._dropped = 0
            yield STDERR, notice.encode()
        yield stream, data


def await_output(thread: threading.Thread, passed: Callable[[], int]) -> bool:
    """Wait for the thread that writes workers' output, for as long as the console takes any. False if it stops."""
    count = passed()
    since = time.monotonic()
    while thread is not threading.current_thread() and thread.is_alive():
        thread.join(0.1)
        if passed() != count:
            count = passed()
            since = time.monotonic()
        elif time.monotonic() - since > _CONSOLE_PATIENCE:
            with contextlib.suppress(OSError):
                os.write(
                    2, b"\nenvherd: the console has stopped reading, so the rest of the workers' output is dropped\n"
                )
            return False
    return thread is not threading.current_thread()
