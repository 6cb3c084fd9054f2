"""What the public classes have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sized
from threading import get_ident
from types import FunctionType
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.stats import Stats

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound="FrontEnd")


class FrontEnd:
    """A context manager around a group of workers."""

    _group: WorkerGroup
    _thread = 0
    _notices: Sized = ()  # those of a group that defers them

    def _adopt(self, group: WorkerGroup) -> None:
        """For a `single_threaded` class: `on_restart` is called as each of its methods ends."""
        self._group = group
        self._notices = group.notices.due
        group.notices.deferred = True

    def stats(self) -> Stats:
        """Each worker's pid, steps, share of time busy, step time, memory and restarts. Prints as a table."""
        return self._group.stats()

    def close(self) -> None:
        """Close what the workers hold, then end them and all that they started. May be called twice."""
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def one_thread(method: Callable[Concatenate[F, P], T]) -> Callable[Concatenate[F, P], T]:
    """Refuses a call while another thread is inside one. No thread can run between the test and the store below."""

    @functools.wraps(method)
    def guarded(self: F, /, *args: P.args, **kwargs: P.kwargs) -> T:
        me = get_ident()
        before = self._thread
        if before and before != me:
            raise RuntimeError(
                f"`{method.__name__}` was called while another thread is using this {type(self).__name__}. "
                "Use it from one thread at a time, for instance under a lock."
            )
        self._thread = me
        try:
            return method(self, *args, **kwargs)
        finally:
            self._thread = before
            if self._notices and not before:
                self._group.notices.deliver()

    return guarded


def single_threaded(cls: type[F]) -> type[F]:
    """Puts `one_thread` on each of a class's public methods, and on `stats`."""
    for name, member in {"stats": FrontEnd.stats, **vars(cls)}.items():
        if isinstance(member, FunctionType) and not name.startswith("_"):
            setattr(cls, name, one_thread(member))
    return cls
