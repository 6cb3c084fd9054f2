"""What tasks ask of the supervising thread. It takes their orders in the sequence in which they were posted."""

from __future__ import annotations

import dataclasses
from asyncio import Future
from collections.abc import Callable
from typing import Any

# Each task gets an exception of its own, since an exception gathers the traceback of whoever it is raised in.
MakeError = Callable[[], BaseException]


@dataclasses.dataclass(eq=False, slots=True)
class StartOrder:
    """`future` is set once the envs are built."""

    future: Future[None]


@dataclasses.dataclass(eq=False, slots=True)
class Lease:
    """One task's claim to an env, from when it asks for one until its `Release`.

    Attributes:
        future: gets the env's index.
        task: identifies the task that asked.
        fresh: it takes only an env that no task has held.
        loss: why its env is gone, if it is.
    """

    future: Future[int]
    task: int
    fresh: bool
    loss: MakeError | None = None


@dataclasses.dataclass(eq=False, slots=True)
class EnvCall:
    """A call of a method of a lease's env. A task gives it up by cancelling `future`.

    Attributes:
        request: what the worker is sent, once it has been made.
    """

    future: Future[Any]
    lease: Lease
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    request: bytes | None = None


@dataclasses.dataclass(eq=False, slots=True)
class Release:
    """Ends a lease, whether or not it has got an env yet."""

    lease: Lease


Order = StartOrder | Lease | EnvCall | Release
