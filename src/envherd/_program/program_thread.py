"""The program's thread: the one that asked for workers, whose stack and thread-local settings they inherit.

Usually that is the present thread. An event loop must not be held, so it has another thread start the workers on
its behalf. Whatever depends on the thread, in the making of a group, therefore goes through this module.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Protocol, TypeVar

T = TypeVar("T")


class OtherThread(Protocol):
    """A thread that has asked for workers and gone on. `stack` is its `running_code()` at that moment."""

    stack: list[CodeType]

    def call(self, function: Callable[[], T], /) -> T:
        """Have that thread call a function, and wait for the result."""


class _Acting(threading.local):
    for_thread: OtherThread | None = None


_acting = _Acting()


@contextlib.contextmanager
def on_behalf_of(thread: OtherThread) -> Iterator[None]:
    _acting.for_thread = thread
    try:
        yield
    finally:
        _acting.for_thread = None


def running_code() -> list[CodeType]:
    """The code on the program's stack, innermost first."""
    if _acting.for_thread is not None:
        return list(_acting.for_thread.stack)
    return [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]


def call(function: Callable[[], T]) -> T:
    """Call a function in the program's thread. It must be quick, for it may hold an event loop."""
    return function() if _acting.for_thread is None else _acting.for_thread.call(function)
