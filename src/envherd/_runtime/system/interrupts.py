"""Keeps Ctrl-C out of short stretches of bookkeeping."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_NO_NEED = contextlib.nullcontext()


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """Hold back SIGINT's handler until the block ends. The block must not wait for long.

    It runs for each request, so it calls the functions that `signal` wraps. The wrappers try to make an enum of
    each handler, which takes most of the time.
    """
    handler = _signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        return _NO_NEED
    return _holding_back(handler)


@contextlib.contextmanager
def _holding_back(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    held: list[FrameType | None] = []
    try:
        _signal.signal(signal.SIGINT, lambda _, frame: held.append(frame))
        yield
    finally:
        _signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held[0])


class HeldInterrupts:
    """Holds Ctrl-C back through a long stretch of work, except at the places where that can stop and go on.

    A second Ctrl-C gets through at once, so code that hangs can still be stopped.
    """

    def __init__(self) -> None:
        self._handler: Callable[[int, FrameType | None], object] | None = None
        self._held: list[FrameType | None] = []
        self._released = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        urgent = self._released or bool(self._held)
        self._held = [frame]
        if urgent:
            self._deliver()

    def _deliver(self) -> None:
        if self._held and self._handler is not None:
            self._handler(signal.SIGINT, self._held.pop())

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return
        self._handler = handler
        self._released = False
        try:
            signal.signal(signal.SIGINT, self._on_signal)
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            self._deliver()

    def release(self) -> None:
        """Inside `holding`: let through a Ctrl-C that was held, and any until `hold`."""
        self._released = True
        self._deliver()

    def hold(self) -> None:
        self._released = False
