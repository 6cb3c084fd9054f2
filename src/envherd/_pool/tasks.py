"""A task on its way, and the service that runs tasks in a worker."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any

from envherd._jobs.send_ahead import DECLINED, HEADER, is_taken_back
from envherd._pool.functions import FunctionLoader
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import ITEM, STEPS
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.pickling import ATOMS, PickledCode
from envherd._runtime.worker.serving import current_session


def pack_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], pack: Callable[[object, str], PickledCode]
) -> bytes | PickledCode:
    if not kwargs and ATOMS.issuperset(map(type, args)):
        return pickle.dumps((args, kwargs), 5)
    try:
        return pack((args, kwargs), "the task")
    except pickle.PicklingError:
        # This fails too. In a partial, the error calls the part at fault "argument 0", or by its keyword.
        pack(functools.partial(print, *args, **kwargs), "the task")
        raise


def _name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


class TaskService:
    """A request holds the task's number, the length of its function's pickle, that pickle, and the arguments'."""

    def __init__(self) -> None:
        self._session = current_session()
        self._status = self._session.channel.status
        self._status.noun = "task"
        self._functions = FunctionLoader()
        self._named: object = None

    def handle(self, request: Payload) -> Payload:
        request_id, number, size = HEADER.unpack_from(request)
        if is_taken_back(self._session, request_id):
            return DECLINED
        words = self._status.words
        words[ITEM] = number + 1
        view = memoryview(request)[HEADER.size :]
        function = self._functions.loads(bytes(view[:size]), self._note_loading)
        if function is not self._named:
            self._status.stage = f"{_name(function)}()"
            self._named = function
        args, kwargs = pickle.loads(view[size:])
        try:
            result = function(*args, **kwargs)
        finally:
            words[STEPS] += 1
        return pickling.dumps(result, "the task's result")

    def _note_loading(self) -> None:
        self._named = None
        self._status.stage = "the loading of its function"

    def closers(self) -> list[Callable[[], object]]:
        return []
