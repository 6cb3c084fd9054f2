"""Settings that a module keeps behind a cached getter, a context variable or a thread-local object."""

from __future__ import annotations

import contextvars
import inspect
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

from envherd._program import program_thread, walk
from envherd._program.walk import MISSING

# What lies behind a module's `name` is described under `name + BEHIND`, and its path is `(name, BEHIND)`.
BEHIND = "()"
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def read(accessor: Any, is_set_by_program: Callable[[Any, str], bool], has_rule: bool) -> Any:
    """In the caller: the setting behind a value, or MISSING. `has_rule` says that the program writes into it."""
    if type(accessor) is contextvars.ContextVar:
        return program_thread.call(lambda: accessor.get(MISSING))
    if issubclass(type(accessor), threading.local):  # the rest of it is the thread's own
        own = program_thread.call(lambda: dict(vars(accessor)))
        return {name: value for name, value in own.items() if is_set_by_program(accessor, name)} or MISSING
    if not is_filled_getter(accessor):
        return MISSING
    value = accessor()
    return value if has_rule or (type(value) is dict and walk.is_plain(value)) else MISSING


def is_getter(value: Any) -> bool:
    """Whether it is a cached function without parameters."""
    if type(value) is not walk.CACHE or type(function := vars(value).get("__wrapped__")) is not FunctionType:
        return False
    code = function.__code__
    return not (code.co_argcount or code.co_kwonlyargcount or code.co_flags & _STARRED)


def is_filled_getter(value: Any) -> bool:
    """Whether it is a getter that has its answer, so that calling it runs nothing."""
    return is_getter(value) and value.cache_info().currsize > 0


def locate(accessor: Any) -> tuple[Any, Callable[[Any], object]]:
    """In a worker: what lies behind it here, and what replaces that. A getter is called, and so fills its cache."""
    if type(accessor) is contextvars.ContextVar:
        return MISSING, accessor.set
    if issubclass(type(accessor), threading.local):
        return MISSING, vars(accessor).update
    fresh = accessor()
    return fresh, lambda value: vars(fresh).update(vars(value))
