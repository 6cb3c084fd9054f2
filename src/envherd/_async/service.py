"""The worker's side: one env, whose methods are called by name."""

from __future__ import annotations

import asyncio
import inspect
import os
import pickle
from collections.abc import Awaitable, Callable
from time import perf_counter_ns
from typing import Any

import gymnasium

from envherd._async.calls import PLAIN
from envherd._async.pieces import PIECE
from envherd._async.task import EnvTask
from envherd._env.kinds import require_instance
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import STEPS
from envherd._runtime.serialization import pickling
from envherd._runtime.worker.serving import current_session

# How often, in seconds, an `async def` method that takes long has its place noted.
_NOTE_EVERY = 0.1
_ASYNCIO = os.path.dirname(asyncio.__file__)
_MISSING = object()


def _awaiting_at(awaitable: Any) -> str:
    """The innermost line at which a coroutine waits, outside asyncio itself."""
    place = ""
    while (frame := getattr(awaitable, "cr_frame", None)) is not None:
        if not frame.f_code.co_filename.startswith(_ASYNCIO):
            place = f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"
        awaitable = awaitable.cr_await
    return place


class AsyncEnvService:
    """A request is a method's name, a zero byte, and the pickle of its arguments.

    The answer is the pickle of the result. A long one is pushed in pieces, of which the reply is the last.
    """

    def __init__(self, env_fn: bytes, index: int) -> None:
        self._session = current_session()
        self._session.never_poll()  # it would take the cores from the event loop, which has to make the next call
        self._status = self._session.channel.status
        self._status.noun = "env"
        self._status.item = self._index = index
        self._name: str | None = None  # of the call that the stage tells of
        make = pickling.loads(env_fn)
        self._task = EnvTask()
        self._run = self._task.context.run
        self._status.stage = "the building of its env"
        self._env = self._finish(self._run(gymnasium.make, make) if isinstance(make, str) else self._run(make))
        require_instance(self._env)

    def handle(self, request: Payload) -> Payload:
        """With many workers to a core each call finds the caches cold, so the usual one runs little Python code."""
        status = self._status
        end_of_name = request.index(b"\0")
        name = request[:end_of_name].decode()
        if name != self._name:
            self._name = name
            status.item = self._index
            status.stage = name if name in ("step", "reset") else f"call({name!r})"
        args, kwargs = pickle.loads(memoryview(request)[end_of_name + 1 :])
        began = perf_counter_ns()
        member = self._run(getattr, self._env, name, _MISSING)  # a property may read context variables too
        if callable(member):
            result = self._run(member, *args, **kwargs)
        else:
            result = self._run(self._call_rare, name, member, args, kwargs)
        if type(result) is not tuple:
            result = self._finish(result)
        if name == "step":
            status.words[STEPS] += 1
        elif name == "reset":
            now = perf_counter_ns()
            status.note_reset(now - began, now)
        answer = pickling.dumps_if_data(result)
        if answer is None:
            answer = pickling.dumps(result, f"the result of {name}")
        elif len(answer) < PIECE:
            return answer + PLAIN
        return answer if len(answer) <= PIECE else self._push_all_but_the_end(answer)

    def _call_rare(self, name: str, member: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Handles a name that is no method of the env itself: an attribute, or something of an env inside a wrapper."""
        if member is _MISSING:
            is_gymnasiums = isinstance(self._env, gymnasium.Env)
            member = self._env.get_wrapper_attr(name) if is_gymnasiums else getattr(self._env, name)
        if callable(member):
            return member(*args, **kwargs)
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
            timer = self._task.loop.call_later(_NOTE_EVERY, note_place)

        self._session.while_idle = self._task.run_until_readable
        timer = self._task.loop.call_later(_NOTE_EVERY, note_place)
        try:
            return self._task.run(awaitable)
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
        return [self._close_env, self._task.close]

    def _close_env(self) -> None:
        if callable(close := getattr(self._env, "close", None)):
            self._finish(self._run(close))
