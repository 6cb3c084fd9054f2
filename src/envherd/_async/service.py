"""The worker's side: one env, whose methods are called by name."""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
import pickle
from collections.abc import Awaitable, Callable
from time import perf_counter_ns
from typing import Any

import gymnasium

from envherd._async.pieces import PIECE
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import STEPS
from envherd._runtime.serialization import pickling
from envherd._runtime.worker.serving import current_session

# How often, in seconds, an `async def` method that takes long has its place noted.
_NOTE_EVERY = 0.1
_ASYNCIO = os.path.dirname(asyncio.__file__)


def _awaiting_at(awaitable: Any) -> str:
    """The innermost line at which a coroutine waits, outside asyncio itself."""
    place = ""
    while (frame := getattr(awaitable, "cr_frame", None)) is not None:
        if not frame.f_code.co_filename.startswith(_ASYNCIO):
            place = f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"
        awaitable = awaitable.cr_await
    return place


def _check_env(env: object) -> None:
    if env is None:
        raise TypeError("env_fn must return an env, got None. Does it lack a `return`?")
    if inspect.isclass(env) or inspect.isroutine(env) or isinstance(env, functools.partial):
        raise TypeError(f"env_fn must return an env, got {env!r}, which would make one. Pass that itself as env_fn.")


class AsyncEnvService:
    """A request is the pickle of a name and arguments. A long answer is pushed in pieces, and the reply is the last."""

    def __init__(self, env_fn: bytes, index: int) -> None:
        self._session = current_session()
        self._status = self._session.channel.status
        self._status.noun = "env"
        self._status.item = self._index = index
        # One loop serves all calls, since what an env opens in one belongs to that loop. It runs only inside an
        # `async def` method, so that a plain method may run a loop of its own.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        make = pickling.loads(env_fn)
        self._status.stage = "the building of its env"
        self._env = self._finish(gymnasium.make(make) if isinstance(make, str) else make())
        _check_env(self._env)

    def handle(self, request: Payload) -> Payload:
        status = self._status
        status.item = self._index
        status.stage = "the loading of a call's arguments"
        name, args, kwargs = pickle.loads(request)
        status.stage = name if name in ("step", "reset") else f"call({name!r})"
        began = perf_counter_ns()
        result = self._call(name, args, kwargs)
        if name == "step":
            status.words[STEPS] += 1
        elif name == "reset":
            now = perf_counter_ns()
            status.note_reset(now - began, now)
        return self._push_all_but_the_end(pickling.dumps(result, f"the result of {name}"))

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if isinstance(self._env, gymnasium.Wrapper) and not hasattr(self._env, name):
            member = self._env.get_wrapper_attr(name)
        else:
            member = getattr(self._env, name)
        if callable(member):
            return self._finish(member(*args, **kwargs))
        if args or kwargs:
            raise TypeError(f"the env's {name} is no method, and so takes no arguments: it is {member!r:.200}")
        return member

    def _finish(self, result: Any) -> Any:
        """What a call returned, or the result of that if it must be awaited."""
        return self._await(result) if inspect.isawaitable(result) else result

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        """A waiting coroutine is on no stack, so the report of a hang could not show it. The stage does instead."""
        stage = self._status.stage
        timer: asyncio.TimerHandle

        def note_place() -> None:
            nonlocal timer
            if place := _awaiting_at(awaitable):
                self._status.stage = f"{stage}, last seen waiting at {place}"
            timer = self._loop.call_later(_NOTE_EVERY, note_place)

        timer = self._loop.call_later(_NOTE_EVERY, note_place)
        try:
            return self._loop.run_until_complete(awaitable)
        finally:
            timer.cancel()
            self._status.stage = stage

    def _push_all_but_the_end(self, answer: bytes) -> bytes:
        """The caller would hold its GIL for as long as it takes to make room for one long message."""
        last = (len(answer) - 1) // PIECE * PIECE
        for start in range(0, last, PIECE):
            self._session.push([memoryview(answer)[start : start + PIECE]])
        return answer[last:]

    def closers(self) -> list[Callable[[], object]]:
        return [self._close_env, self._close_loop]

    def _close_env(self) -> None:
        if callable(close := getattr(self._env, "close", None)):
            self._finish(close())

    def _close_loop(self) -> None:
        """As `asyncio.run` ends: the env's own tasks get to run their `finally` blocks."""
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
