"""Objects that come through a fork unchanged, but that the standard `pickle` breaks: dotted configs, and sentinels."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from envherd._runtime.serialization.importable import is_importable, is_users


def reduce_config(obj: Any) -> Any:
    """As `reducer_override`, for a dict that is its own `__dict__`, and for an object with a `__getattr__`.

    Loading asks the empty object for `__setstate__`, to which the latter may raise anything, or answer None.
    """
    kind: Any = type(obj)
    is_own_dict = issubclass(kind, dict) and kind.__dictoffset__ and object.__getattribute__(obj, "__dict__") is obj
    if not (is_own_dict or hasattr(kind, "__getattr__")) or hasattr(kind, "__setstate__"):
        return NotImplemented
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return NotImplemented
    reduced: Any = kind.__reduce_ex__(obj, 5)
    make, arguments, state, *items = reduced
    if is_own_dict:
        return make, arguments, (), *items, _become_own_dict
    return make, arguments, state, *items, _set_state


def _become_own_dict(obj: object, _: object) -> None:
    object.__setattr__(obj, "__dict__", obj)


def _set_state(obj: object, state: Any) -> None:
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


def home_of_sentinel(obj: object) -> tuple[ModuleType, str] | None:
    """The first of the user's modules that holds a bare `object()`, and under which name."""
    modules = _users_modules(len(sys.modules))
    return next(((each, name) for each in modules for name, value in list(vars(each).items()) if value is obj), None)


@functools.lru_cache(maxsize=1)
def _users_modules(count: int) -> list[ModuleType]:
    modules = (each for each in list(sys.modules.values()) if type(each) is ModuleType)
    return [each for each in modules if is_users(each) and is_importable(each)]


def sentinel(module: str, name: str) -> object:
    found = vars(importlib.import_module(module)).get(name)
    return found if type(found) is object else object()
