"""Finds a number that an episode has changed in an env, and that the env's `reset` then leaves as it is.

It only observes. To put such a number back could set it at odds with the rest of the env, or with a simulator.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np

from envherd._episodes.saved_state import is_generator, is_stateless
from envherd._program import code, walk
from envherd._vector.worker.layers import attribute, attribute_values, existing_dict

_NUMBERS = (int, float, np.number, np.bool_)
# So many attributes are looked at, nearest first.
_LIMIT = 1000

_Path = tuple[str, ...]


@functools.lru_cache(256)
def _names_in(kind: type) -> list[str]:
    """Those that its instances may store. To ask one for its `__dict__` would make it slower: see `layers.py`."""
    names: set[str] = set()
    for base in walk.mro(kind):
        for name, member in walk.namespace(base).items():
            names.add(name)
            names.update(code.mentioned(member.__code__) if type(member) is types.FunctionType else ())
    return sorted(name for name in names if name[:2] != "__" and _is_stored(kind, name))


def _is_stored(kind: type, name: str) -> bool:
    """Whether reading it runs no code."""
    member = type(walk.in_class(kind, name))
    return member is types.MemberDescriptorType or not hasattr(member, "__get__")


def _stored_names(holder: Any) -> list[str]:
    """Those in its class's code, if they account for all that it holds. If not, it is asked for its `__dict__`."""
    kind: Any = type(holder)
    names = _names_in(kind)
    values = ((attribute(holder, name), walk.in_class(kind, name)) for name in names)
    named = sum(value is not None and value is not default for value, default in values)
    held = sum(value is not None and value is not kind for value in attribute_values(holder))
    if named == held and existing_dict(holder) is None:
        return names
    own = (name for name in walk.attributes(holder) if type(name) is str and _is_stored(kind, name))
    return list(dict.fromkeys([*names, *own]))


def _has_attributes(value: Any) -> bool:
    if is_stateless(value) or is_generator(value):
        return False
    return type(value) is types.SimpleNamespace or walk.is_written_in_python(type(value))


def _attributes(env: Any, without: Iterable[Any]) -> Iterator[tuple[_Path, Any]]:
    seen = {id(env), *map(id, without)}
    queue: deque[tuple[_Path, Any]] = deque([((), env)])
    while queue:
        path, holder = queue.popleft()
        for name in _stored_names(holder):
            if (value := attribute(holder, name)) is None:
                continue
            yield (*path, name), value
            if id(value) not in seen and _has_attributes(value):
                seen.add(id(value))
                queue.append(((*path, name), value))


def _are_equal(this: Any, that: Any) -> bool:
    return this is that or (walk.is_a(this, _NUMBERS) and walk.is_a(that, _NUMBERS) and bool(this == that))


class LeftBehind:
    """The numbers among the attributes of an env that has just been built, and of the objects that these hold.

    One that any reset changes is the reset's business, and is watched no longer. So is the flag of a lazy set-up.
    """

    def __init__(self, env: Any, without: Iterable[Any]) -> None:
        self._env = env
        found = itertools.islice(_attributes(env, without), _LIMIT)
        self._built = {path: value for path, value in found if walk.is_a(value, _NUMBERS)}
        self._changed: dict[_Path, Any] = {}

    def _read(self, path: _Path) -> Any:
        try:
            return functools.reduce(object.__getattribute__, path, self._env)
        except AttributeError:
            return None

    def _changes(self) -> dict[_Path, Any]:
        built = self._built.items()
        return {path: now for path, first in built if not _are_equal(now := self._read(path), first)}

    def before_reset(self) -> bool:
        """Returns whether any has changed, and so may be left behind."""
        self._changed = self._changes()
        return bool(self._changed)

    def after_reset(self, shared: Callable[[], Container[object]]) -> str | None:
        """The name of one that is left behind. `shared` gives the ids of the objects that a new env would hold too."""
        before = self._changed
        after = self._changes()
        for path in before.keys() | after.keys():
            is_left = path in before and path in after and _are_equal(before[path], after[path])
            if is_left and not self._is_in(path, shared()):
                return ".".join((type(self._env).__name__, *path))
            del self._built[path]
        return None

    def _is_in(self, path: _Path, ids: Container[object]) -> bool:
        return any(id(self._read(path[:end])) in ids for end in range(len(path)))
