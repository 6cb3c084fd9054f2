"""Lets functions from a script or notebook see the globals that the initializer has set in their worker.

Such code travels by value, and each pickle brings a copy of the caller's globals. Here the worker's own replace them.
"""

from __future__ import annotations

import pickle
from types import FunctionType, ModuleType
from typing import Any

Namespace = dict[str, Any]

# What the initializer cannot have changed but by binding its name anew.
_FIXED = (type(None), int, float, complex, str, bytes, type, FunctionType, ModuleType)

_kept: dict[str | None, Namespace] = {}
_arrivals: list[Namespace] | None = None


def arrived(namespaces: list[Namespace]) -> None:
    """Take note of the globals of functions that have just been unpickled."""
    if _arrivals is not None:
        _arrivals.extend(namespaces)
    for namespace in namespaces:
        namespace.update(_kept.get(namespace.get("__name__"), ()))


def is_kept(module: str, name: str) -> bool:
    """Whether all functions from that script get the very same object under this name."""
    return name in _kept.get(module, ())


def run_initializer(data: bytes) -> None:
    """Call a pickled function with its arguments. Keep the globals that it binds, and the objects that it may fill."""
    global _arrivals
    namespaces = _arrivals = []
    initializer, arguments = pickle.loads(data)
    _arrivals = None
    before = [dict(namespace) for namespace in namespaces]
    if initializer is not None:
        initializer(*arguments)
    for namespace, old in zip(namespaces, before, strict=True):
        for name, value in namespace.items():
            bound = name not in old or old[name] is not value
            if (bound or not isinstance(value, _FIXED)) and not name.startswith("__"):
                _kept.setdefault(namespace.get("__name__"), {})[name] = value
