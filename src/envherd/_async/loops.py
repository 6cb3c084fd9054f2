"""The ways in which other threads reach an event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def is_ordinary(error: BaseException | None) -> bool:
    """Whether a task can be given it as it is. asyncio acts on the others, as on a cancellation or an exit."""
    return isinstance(error, Exception) and not isinstance(error, SystemExit | StopIteration)


def settle_now(future: asyncio.Future[Any], value: object = None, error: BaseException | None = None) -> None:
    """As `settle`, in the loop's own thread."""
    if future.done():  # such as one whose task has been cancelled
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


def settle(future: asyncio.Future[Any], value: object = None, error: BaseException | None = None) -> None:
    """From any thread: give a future its result, or its exception."""
    try:  # noqa: SIM105 - this is on the path of every call
        future.get_loop().call_soon_threadsafe(settle_now, future, value, error)
    except RuntimeError:  # the loop is closed, so nobody waits
        pass


class LoopThread:
    """The thread of the running loop, as a `program_thread.OtherThread`. Make it in the task that starts the envs."""

    def __init__(self) -> None:
        self.stack = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()

    def call(self, function: Callable[[], T], /) -> T:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function())
                except BaseException as error:
                    outcome.set_exception(error)

        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(run, context=self._context)
        while not concurrent.futures.wait([outcome], timeout=0.1).done:
            if not self._loop.is_running() and outcome.cancel():
                return self._context.run(function)
        return outcome.result()


class LoopCallback:
    """Calls a function of the user's, plain or `async def`, on the loop that was last used.

    Attributes:
        loop: that loop.
    """

    def __init__(self, function: Callable[[Any], object]) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._function = function
        self._tasks: set[asyncio.Future[Any]] = set()  # a loop refers to its tasks only weakly

    def __call__(self, argument: object) -> None:
        assert self.loop is not None
        try:
            self.loop.call_soon_threadsafe(self._call, argument)
        except RuntimeError:  # the program is between two calls of `asyncio.run`
            self._call_without_loop(argument)

    def _call(self, argument: object) -> None:
        result = self._function(argument)
        if inspect.isawaitable(result):
            task = asyncio.ensure_future(result)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _call_without_loop(self, argument: object) -> None:
        async def call() -> None:
            asyncio.get_running_loop().call_soon(self._call, argument)  # the loop logs an exception, as ever
            await asyncio.sleep(0)
            if self._tasks:
                await asyncio.wait(self._tasks)

        self._tasks.clear()  # they ended with their loop
        asyncio.run(call())
