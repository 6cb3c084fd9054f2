"""Keeps a class that travels by value one class, with its own state, however often it goes to and fro.

It comes home as a token: by value, cloudpickle would overwrite the original's methods with copies that no longer see
the original globals. When it reaches a worker again, only what the caller has changed since is applied.
"""

from __future__ import annotations

import contextlib
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from envherd._runtime.serialization.unpicklable import globals_read

_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_received: weakref.WeakSet[type] = weakref.WeakSet()
_last_arrival: weakref.WeakKeyDictionary[type, dict[str, object]] = weakref.WeakKeyDictionary()
_CODE = (FunctionType, classmethod, staticmethod, property)
_DEPTH = 6


def token_of(cls: type) -> str:
    _by_token[_tokens.setdefault(cls, uuid.uuid4().hex)] = cls
    return _tokens[cls]


def inherit(classes: Iterable[type]) -> None:
    """In a snapshot: treat these classes, whose tokens the caller has too, as if they had arrived."""
    for cls in classes:
        _received.add(cls)
        _last_arrival[cls] = {name: _fingerprint(value, _DEPTH) for name, value in vars(cls).items()}


def _original(token: str) -> type:
    return _by_token[token]


def reduce_received(cls: type) -> tuple[Any, ...] | None:
    return (_original, (_tokens[cls],)) if cls in _received else None


def reduce(cls: type, reduced: tuple[Any, ...], homeward: bool) -> tuple[Any, ...]:
    """Wraps cloudpickle's way to send a class by value."""
    make, arguments, state, _, _, set_state = reduced
    return _skeleton, (token_of(cls), make, arguments, homeward), (set_state, state), None, None, _set_state


def _skeleton(token: str, make: Callable[..., type], arguments: tuple[Any, ...], homeward: bool) -> type:
    if (cls := _by_token.get(token)) is None:
        cls = _by_token[token] = make(*arguments)
        _tokens[cls] = token
        _last_arrival[cls] = {}
        if not homeward:
            _received.add(cls)
    return cls


def _set_state(cls: type, given: tuple[Any, ...]) -> None:
    set_state, (attributes, slots) = given
    if (before := _last_arrival.get(cls)) is None:  # it is this process's own
        return
    now = _last_arrival[cls] = {name: _fingerprint(value, _DEPTH) for name, value in attributes.items()}
    changed = {name for name in attributes if name not in before or before[name] != now[name]}
    if any(isinstance(attributes[name], _CODE) for name in changed):  # methods share their globals, so they go together
        changed.update(name for name, value in attributes.items() if isinstance(value, _CODE))
    set_state(cls, ({name: value for name, value in attributes.items() if name in changed}, slots))


def _fingerprint(value: Any, depth: int) -> object:
    """Equal for two arrivals of a value that the sender has not changed."""
    if isinstance(value, type | ModuleType) or not depth:
        return getattr(value, "__name__", None) if depth else None
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data) if value.ndim else repr(value)
    parts: Iterable[Any]
    if isinstance(value, FunctionType):
        used = [value.__globals__.get(name) for name in globals_read(value.__code__)]
        parts = hash(value.__code__), value.__defaults__, value.__kwdefaults__, used, *_cells(value)
    elif isinstance(value, classmethod | staticmethod | property):
        parts = [value.fget, value.fset] if isinstance(value, property) else [value.__func__]
    elif isinstance(value, dict | list | tuple | set | frozenset):
        parts = (*value, *value.values()) if isinstance(value, dict) else value
    elif isinstance(value, int | float | str | bytes | None):
        return repr(value)
    else:
        try:
            parts = value.__reduce_ex__(2)[1:3]
        except Exception:
            return type(value).__name__
    return hash(tuple(_fingerprint(part, depth - 1) for part in parts))


def _cells(function: FunctionType) -> Iterable[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
