"""Objects that come through a fork unchanged, but that the standard `pickle` breaks: dotted configs, and sentinels."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import importlib
import struct
import sys
from types import MemberDescriptorType, ModuleType
from typing import Any

from envherd._program.modules import is_importable, is_users


def reduce_config(obj: Any) -> Any:
    """As `reducer_override`, for a dict that is its own `__dict__`, and for an object with a `__getattr__`.

    Loading asks the empty object for `__setstate__`, and such a `__getattr__` may raise anything, or answer None.
    """
    kind: Any = type(obj)
    is_own_dict = issubclass(kind, dict) and kind.__dictoffset__ and object.__getattribute__(obj, "__dict__") is obj
    if not (is_own_dict or hasattr(kind, "__getattr__")) or hasattr(kind, "__setstate__"):
        return NotImplemented
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return NotImplemented
    reduced: Any = _reduce_without_getstate(obj) or kind.__reduce_ex__(obj, 5)
    make, arguments, state, *items = reduced
    if is_own_dict:
        return make, arguments, (), *items, _become_own_dict
    return make, arguments, state, *items, _set_state


def _reduce_without_getstate(obj: Any) -> tuple[Any, ...] | None:
    """For Python 3.10, whose `object` has no `__getstate__`, so that `pickle` would ask `__getattr__` for one.

    None if the class has a say in its pickle, or state that only C code sees.
    """
    kind: Any = type(obj)
    if any(hasattr(kind, name) for name in ("__getstate__", "__getnewargs__", "__getnewargs_ex__")):
        return None
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    slots = {name: member for name, member in members if isinstance(member, MemberDescriptorType)}
    base = next(each for each in (dict, list, object) if issubclass(kind, each))
    pointers = len(slots) + bool(kind.__dictoffset__) + bool(kind.__weakrefoffset__)
    if kind.__itemsize__ or kind.__basicsize__ > base.__basicsize__ + pointers * struct.calcsize("P"):
        return None
    attributes = object.__getattribute__(obj, "__dict__") if kind.__dictoffset__ else None
    filled = {}
    for name, slot in slots.items():
        with contextlib.suppress(AttributeError):
            filled[name] = slot.__get__(obj)
    list_items = iter(obj) if base is list else None
    dict_items = iter(kind.items(obj)) if base is dict else None
    return copyreg.__newobj__, (kind,), (attributes, filled), list_items, dict_items  # type: ignore[attr-defined]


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
