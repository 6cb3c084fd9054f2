"""Lets functions from a script or notebook see the globals that the initializer has set in their worker.

Such code travels by value, and each pickle brings a copy of the caller's globals. Here the worker's own replace them.
A global that the initializer has only read gives way again as soon as the program changes it.
"""

from __future__ import annotations

import pickle
from types import FunctionType, ModuleType
from typing import Any

from envherd._runtime.serialization.classes import Digest

Namespace = dict[str, Any]

# Values that cannot change in place: the initializer can only give their names another value.
_FIXED = (type(None), int, float, complex, str, bytes, type, FunctionType, ModuleType)

_kept: dict[str | None, Namespace] = {}
# Of the kept globals that the initializer left as they came, by script and name: the digest of each.
_only_read: dict[tuple[str | None, str], object] = {}
_arrivals: list[Namespace] | None = None


def arrived(namespaces: list[Namespace], digest: Digest) -> None:
    """Take note of the globals of functions that have just been unpickled."""
    if _arrivals is not None:
        _arrivals.extend(namespaces)
    for namespace in {id(each): each for each in namespaces}.values():
        script = namespace.get("__name__")
        for name, value in list(_kept.get(script, {}).items()):
            known = _only_read.get((script, name))
            if known is not None and name in namespace and digest(namespace[name]) != known:
                del _kept[script][name], _only_read[script, name]
            else:
                namespace[name] = value


def is_kept(module: str, name: str) -> bool:
    """Whether all functions from that script get the very same object under this name."""
    return name in _kept.get(module, ())


def run_initializer(data: bytes, digest: Digest) -> None:
    """Call a pickled function with its arguments. Keep the globals that it binds, and the objects that it may fill."""
    global _arrivals
    arrivals = _arrivals = []
    initializer, arguments = pickle.loads(data)
    _arrivals = None
    namespaces = list({id(each): each for each in arrivals}.values())
    before = [dict(namespace) for namespace in namespaces]
    digests = {id(value): digest(value) for old in before for name, value in old.items() if _may_fill(name, value)}
    if initializer is not None:
        initializer(*arguments)
    for namespace, old in zip(namespaces, before, strict=True):
        script = namespace.get("__name__")
        for name, value in namespace.items():
            bound = name not in old or old[name] is not value
            if _may_fill(name, value) or (bound and not name.startswith("__")):
                _kept.setdefault(script, {})[name] = value
                if not bound and digest(value) == digests[id(value)]:
                    _only_read[script, name] = digests[id(value)]


def _may_fill(name: str, value: object) -> bool:
    return not issubclass(type(value), _FIXED) and not name.startswith("__")
