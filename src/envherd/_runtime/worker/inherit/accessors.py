"""Settings that a module keeps behind a cached getter, a context variable or a thread-local object."""

from __future__ import annotations

import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

from envherd._runtime.system import program_thread
from envherd._runtime.worker.inherit import nodes
from envherd._runtime.worker.inherit.nodes import MISSING

# What lies behind a module's `name` is described under `name + SUFFIX`.
SUFFIX = "()"
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_CACHED = type(functools.cache(id))


def read(accessor: Any, assigned: Collection[str]) -> Any:
    """In the caller: the setting behind a value, or MISSING. A getter is called only if it has its answer cached."""
    if type(accessor) is contextvars.ContextVar:
        return program_thread.call(lambda: accessor.get(MISSING))
    if issubclass(type(accessor), threading.local):  # the rest of it is likely to be the thread's connections
        own = program_thread.call(lambda: dict(vars(accessor)))
        return {name: value for name, value in own.items() if name in assigned} or MISSING
    if not _is_filled_getter(accessor):
        return MISSING
    value = accessor()
    attributes = nodes.own_attributes(value) or {}
    changed = any(name in assigned for name in attributes)
    is_setting = nodes.is_plain(value) if type(value) is dict else changed and nodes.kind_of(value) != nodes.RESOURCE
    return value if is_setting else MISSING


def _is_filled_getter(value: Any) -> bool:
    if type(value) is not _CACHED or type(function := vars(value).get("__wrapped__")) is not FunctionType:
        return False
    code = function.__code__
    has_parameters = code.co_argcount or code.co_kwonlyargcount or code.co_flags & _STARRED
    return not has_parameters and value.cache_info().currsize > 0


def locate(accessor: Any) -> tuple[Any, Callable[[Any], object]]:
    """In a worker: what lies behind it here, and what replaces that. A getter is called, and so fills its cache."""
    if type(accessor) is contextvars.ContextVar:
        return MISSING, accessor.set
    if issubclass(type(accessor), threading.local):
        return MISSING, vars(accessor).update
    fresh = accessor()
    return fresh, lambda value: vars(fresh).update(vars(value))
