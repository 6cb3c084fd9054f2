"""What a task holds."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from envherd._async.orders import EnvCall, Lease, Order, Release


class EnvHandle:
    """One env, for as long as the block of `AsyncEnvs.acquire` lasts. It takes one call at a time.

    A call that is cancelled still runs to its end in the env, if it had begun. Its result is dropped, and the
    next call waits for it.

    If the env is given back during such a call, nobody gets it until the call ends. It is replaced if the call passes
    `timeout`. With no `timeout` it is replaced after 5 seconds, which does not count against `max_restarts`.

    A second call at once, or one after the block, raises `RuntimeError`. If a method raises `SystemExit`,
    `KeyboardInterrupt`, `CancelledError` or `StopIteration`, which asyncio would act on, you get a `RemoteError`.

    Attributes:
        index: the env's number, as in `stats()` and in errors.
    """

    def __init__(self, post: Callable[[Order], None], lease: Lease, index: int) -> None:
        self.index = index
        self._post = post
        self._lease = lease
        self._given_back = False
        self._call: EnvCall | None = None

    async def reset(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the env's `reset`. Nothing else does: an env comes as its last holder left it."""
        return await self.call("reset", *args, **kwargs)

    async def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the env's `step`."""
        return await self.call("step", *args, **kwargs)

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call any method of the env, or read an attribute. Gymnasium's wrappers are looked through."""
        if not isinstance(name, str):
            raise TypeError(f"name must be the name of a method, as in call('render'), got {name!r}")
        if self._given_back:
            raise RuntimeError(
                f"`{name}` was called on env {self.index} after it was given back, and another task may hold it now. "
                "Use an env only inside its `async with envs.acquire()` block."
            )
        # A task that has just been cancelled may not have run its `finally` yet.
        if self._call is not None and not self._call.future.cancelled():
            raise RuntimeError(
                f"`{name}` was called on env {self.index} while its `{self._call.name}` is still awaited. An env takes "
                "one call at a time: await each before the next, or give each task an env of its own."
            )
        call = EnvCall(asyncio.get_running_loop().create_future(), self._lease, name, args, kwargs)
        self._call = call
        try:
            self._post(call)
            return await call.future
        finally:
            if self._call is call:
                self._call = None

    def __repr__(self) -> str:
        return f"<EnvHandle of env {self.index}{', given back' if self._given_back else ''}>"


class Acquisition:
    """What `AsyncEnvs.acquire` returns, for `async with`."""

    def __init__(self, post: Callable[[Order], None], fresh: bool) -> None:
        self._post = post
        self._fresh = fresh
        self._lease: Lease | None = None
        self._handle: EnvHandle | None = None

    async def __aenter__(self) -> EnvHandle:
        if self._lease is not None:
            raise RuntimeError("this acquire() has been entered already. Write `async with envs.acquire()` each time.")
        lease = Lease(asyncio.get_running_loop().create_future(), id(asyncio.current_task()), self._fresh)
        self._lease = lease
        try:
            self._post(lease)
            index = await lease.future
        except BaseException:
            self._post(Release(lease))  # an env may be on its way to this task
            raise
        self._handle = EnvHandle(self._post, lease, index)
        return self._handle

    async def __aexit__(self, *_: object) -> None:
        """It awaits nothing, so no cancellation can keep the env from going back."""
        if self._lease is not None and self._handle is not None:
            self._handle._given_back = True
            self._post(Release(self._lease))

    def __await__(self) -> Any:
        raise TypeError("write `async with envs.acquire() as env:`, which also gives the env back")
