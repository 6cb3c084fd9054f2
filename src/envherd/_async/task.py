"""Runs an env's calls as one coroutine of the user's program would: in one task, with one set of context variables.

What an env opens in one call belongs to the loop, and anyio's cancel scopes also to the task, of that call. The loop
runs inside an `async def` call and between calls, but not inside a plain one, which may run a loop of its own.
"""

from __future__ import annotations

import asyncio
import contextvars
import select
import socket
import sys
import types
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from envherd._async.loops import settle_now


class _AwaitedCall(NamedTuple):
    """`ended` gets the result and the exception as a pair, since a future takes some exceptions for its own."""

    awaitable: Awaitable[Any]
    ended: asyncio.Future[tuple[Any, BaseException | None]]


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@types.coroutine
def _in_context(context: contextvars.Context, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Await it in `context`. Before Python 3.11 a task can only be given a copy of a context."""
    coroutine = _awaited(awaitable)
    resume: Callable[[Any], Any] = coroutine.send
    given: Any = None
    while True:
        try:
            waits_for = context.run(resume, given)
        except StopIteration as end:
            return end.value
        try:
            given = yield waits_for
            resume = coroutine.send
        except BaseException as error:
            given = error
            resume = coroutine.throw


class EnvTask:
    """One env's loop and task.

    Attributes:
        context: has the env's context variables. Plain calls are to run in it too.
    """

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        self.context = contextvars.copy_context()
        self._task: asyncio.Task[None] | None = None
        self._call: _AwaitedCall | None = None  # until it has ended
        self._has_call: asyncio.Future[None] = self.loop.create_future()
        self._pause: asyncio.Future[None] = self.loop.create_future()  # ends the loop's run between two calls
        self._cancelled: asyncio.CancelledError | None = None  # between two calls
        self._in_own_run = False
        self._watcher = ThreadPoolExecutor(1)  # it starts its thread only if it is used

    def run(self, awaitable: Awaitable[Any]) -> Any:
        """Await it in the env's task."""
        if self._call is not None and self._task is not None and self._task.cancel():  # an interrupt cut it short
            self._run_until(self._call.ended)
        if self._task is None or self._task.done():
            self._task = self.loop.create_task(self._serve(), name="env")
        call = self._call = _AwaitedCall(awaitable, self.loop.create_future())
        settle_now(self._has_call)
        result, error = self._run_until(call.ended)
        if error is not None:
            raise error
        return result

    def run_until_readable(self, wakeup: socket.socket) -> None:
        """Between two calls: let the tasks that the env has left behind go on, such as one that answers pings."""
        # A scope of anyio's cancels its task at every turn of the loop, which would take a whole core.
        if self._cancelled or self.loop.is_closed():
            return
        pause = self._pause = self.loop.create_future()
        try:
            self.loop.add_reader(wakeup, settle_now, pause)
        except NotImplementedError:  # Windows' loop
            watching: asyncio.Future[Any] = self.loop.run_in_executor(self._watcher, select.select, [wakeup], [], [])
            watching.add_done_callback(lambda _: settle_now(pause))
            self._run_until(pause)
            return
        try:
            self._run_until(pause)
        finally:
            self.loop.remove_reader(wakeup)

    def _run_until(self, future: asyncio.Future[Any]) -> Any:
        self._in_own_run = True
        try:
            return self.loop.run_until_complete(future)
        finally:
            self._in_own_run = False

    async def _serve(self) -> None:
        while True:
            call = await self._next_call()
            try:
                call.ended.set_result((await _in_context(self.context, call.awaitable), None))
            except BaseException as error:
                call.ended.set_result((None, error))
            self._call = None

    async def _next_call(self) -> _AwaitedCall:
        """A cancellation that comes between two calls is passed on to the next, at its first `await`."""
        while self._call is None:
            self._has_call = self.loop.create_future()
            try:
                await self._has_call
            except asyncio.CancelledError as error:
                if not self._in_own_run:  # `close`, or a plain method, is ending all the tasks of the loop
                    raise
                self._cancelled = error
                settle_now(self._pause)
        if self._cancelled and self._task is not None:
            self._task.cancel(*self._cancelled.args[:1])
            if sys.version_info >= (3, 11):
                self._task.uncancel()  # it has been counted already
        self._cancelled = None
        return self._call

    def close(self) -> None:
        """As `asyncio.run` ends: the env's tasks and async generators get to run their `finally` blocks."""
        if self.loop.is_closed():
            return
        if self._call is not None:
            self.run(asyncio.sleep(0))
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.run_until_complete(self.context.run(self.loop.create_task, self.loop.shutdown_asyncgens()))
        self.loop.run_until_complete(self.loop.shutdown_default_executor())
        self.loop.close()
        self._watcher.shutdown(wait=False)
