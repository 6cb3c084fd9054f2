"""`envherd.AsyncEnvs`."""

from __future__ import annotations

import asyncio
import dataclasses
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from envherd._async.handle import Acquisition, EnvHandle
from envherd._async.loops import LoopCallback
from envherd._async.orders import Order, StartOrder
from envherd._async.thread import EnvsThread
from envherd._runtime.options import MAX_WORKERS, Options, PoolArgs, check_count

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from envherd._runtime.supervision.stats import Stats


class AsyncEnvs:
    """Envs for asyncio tasks, each in a process that can be killed. See docs/asyncio.md.

    Use it with `async with`, or await `start` and `close`.

    **Async envs.** An env's `async def` methods all run in one task of the worker's event loop, so a context manager
    that `reset` enters, such as an MCP session, may be left in `close`. All calls share one set of context variables.
    Tasks that the env starts go on between calls, and pause only inside a plain method. After `close` they are
    cancelled, and async generators are finished, as at the end of `asyncio.run`.

    **Options.** `on_restart` is called on the event loop, and may be `async def`. With `max_worker_memory`, an env that
    has grown too large is built anew when it is given back. An env that has used up `max_restarts` is retired, with a
    logged warning.

    **Your event loop.** The same envs can serve one `asyncio.run` after another, and uvloop works. Starting,
    restarting, pickling and closing happen in other threads, except for the small, plain data of a quick call. On
    Linux, only about two envs to a core compute at once as they start or close, so that the loop still gets a core. A
    few things do hold the loop:

    - One very long `str` is pickled and unpickled in one go. Arrays, `bytes` and containers are not.
    - Python's garbage collector stops every thread. A result of millions of objects sets it off, and so can a program's
      first start, which reads its code.
    - A start that forks your program for a snapshot stops it for the fork.

    Args:
        env_fn: makes one env, in its worker: any object whose methods are plain or `async def`. It may itself be
            `async def`, or a Gymnasium id.
        num_envs: how many; by default, one for each usable core. Envs that mostly wait can far outnumber the cores.
        **options: those that every envherd class takes, and `max_worker_memory`. `timeout` is for one call.
            `max_restarts` is 10 unless given.
    """

    def __init__(
        self, env_fn: Callable[[], Any] | str, num_envs: int | None = None, **options: Unpack[PoolArgs]
    ) -> None:
        if not isinstance(env_fn, str) and not callable(env_fn):
            raise TypeError(f"env_fn must be one function that makes an env, such as its class, got {env_fn!r:.200}")
        if "num_workers" in options:
            raise TypeError("unexpected keyword argument 'num_workers'. Each env has a process: pass num_envs.")
        count = None if num_envs is None else check_count("num_envs", num_envs, most=MAX_WORKERS)
        checked = Options.parse(options, PoolArgs, max_restarts=10)
        self._on_restart = None if checked.on_restart is None else LoopCallback(checked.on_restart)
        self._thread = EnvsThread(env_fn, count, dataclasses.replace(checked, on_restart=self._on_restart))
        weakref.finalize(self, self._thread.stop).atexit = False

    @property
    def num_envs(self) -> int | None:
        """How many envs it starts with. If that was not given, it is None until the start."""
        return self._thread.num_envs

    async def start(self) -> Self:
        """Build the envs, and wait until all are ready. Otherwise the first `acquire` does."""
        started = asyncio.get_running_loop().create_future()
        self._post(StartOrder(started))
        await started
        return self

    def acquire(self, *, fresh: bool = False) -> AbstractAsyncContextManager[EnvHandle]:
        """For `async with`: wait for a free env, in the order of asking, and give it back as the block ends.

        With `fresh`, it is an env that no earlier task has held, in a process that has had no other env.
        Raises WorkerError, with the cause, when no env can be had any more.
        """
        if not isinstance(fresh, bool):
            raise TypeError(f"fresh must be True or False, got {fresh!r:.200}")
        return Acquisition(self._post, fresh)

    def stats(self) -> Stats:
        """A row for each env. It is not awaited, and does not wait for any env.

        It takes about 0.1 ms for each env, and waits 4 ms at most for new figures of memory. If that is too short, it
        gives ones that are up to 10 seconds old.
        """
        return self._thread.stats()

    async def close(self) -> None:
        """Close the envs, then end their workers and all that those started. Tasks that wait get a WorkerError.

        It may be called twice. If it is cancelled, the closing goes on.
        """
        ended = asyncio.get_running_loop().create_future()
        self._thread.close(ended)
        await ended

    def _post(self, order: Order) -> None:
        """Each `EnvHandle` holds this bound method, so the envs stay open for as long as a handle exists."""
        if self._on_restart is not None and hasattr(order, "future"):
            self._on_restart.loop = order.future.get_loop()
        self._thread.post(order)

    if not TYPE_CHECKING:

        def __enter__(self):
            raise TypeError("write `async with envherd.AsyncEnvs(...)`, inside an `async def` function")

        def __exit__(self, *_):
            """Python looks for this before it calls `__enter__`."""

    async def __aenter__(self) -> Self:
        try:
            return await self.start()
        except (Exception, asyncio.CancelledError):
            await self.close()
            raise

    async def __aexit__(self, *_: object) -> None:
        await self.close()
