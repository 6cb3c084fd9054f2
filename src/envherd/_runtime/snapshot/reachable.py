"""Finds the objects that code in a snapshot's workers can get at."""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from envherd._runtime.serialization.importable import attribute, is_users
from envherd._runtime.serialization.preload import home_of

# Code that uses one of these builtins can read any global of its module.
_READ_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
_MAX_NAME = 200


class Reachable:
    """A walk along references, from what the workers start with. It errs towards finding too much.

    A module's globals hold nearly everything, so the walk takes from them only the names that the user's code mentions.

    Attributes:
        objects: what was found, by id.
        names: the names and short strings in the user's code and data.
        numbers: the integers in the user's data.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.objects: dict[int, Any] = {}
        self.names: set[str] = set()
        self.numbers: set[int] = set()
        self._modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
        self._owners = {id(_globals(module)): module for module in self._modules}
        self._users_modules: list[ModuleType] = []
        self._walk(list(roots))
        known = None
        while known != (size := len(self.objects) + len(self.names)):
            known = size
            self._walk(list(self._named()))

    def _walk(self, queue: list[Any]) -> None:
        while queue:
            value = queue.pop()
            kind = type(value)
            if kind is str:
                if len(value) < _MAX_NAME:
                    self.names.add(value)
            elif kind is int:
                self.numbers.add(value)
            elif kind is not float and id(value) not in self.objects:
                self.objects[id(value)] = value
                queue += self._parts(value)

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, ModuleType):
            if is_users(value):
                self._users_modules.append(value)
            return ()
        if kind is FunctionType:
            return self._parts_of_function(value)
        if kind is FrameType or value is sys.modules or id(value) in self._owners:
            return ()
        if issubclass(kind, type) and not self._is_users(value):
            return type.__getattribute__(value, "__mro__")  # type: ignore[no-any-return]
        return _referents(value)

    def _is_users(self, code: Any) -> bool:
        home = sys.modules.get(home_of(code))
        return home is None or is_users(home)

    def _parts_of_function(self, function: FunctionType) -> Iterable[Any]:
        namespace = function.__globals__
        parts = [each for each in gc.get_referents(function) if each is not namespace]
        module = self._owners.get(id(namespace))
        if module is not None and not is_users(module):
            return parts
        names = set(_mentioned(function.__code__))
        self.names |= names
        if names & _READ_ANY_GLOBAL:
            names = set(namespace)
        return [*parts, *(namespace[name] for name in names if name in namespace)]

    def _named(self) -> Iterator[Any]:
        """What the names so far may stand for: modules, entry points, and the globals of the user's modules."""
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        for name in list(self.names):
            if name in registry:
                yield registry[name]
            module, _, member = name.rpartition(":" if ":" in name else ".")
            if module in sys.modules:
                yield sys.modules[module]
                yield attribute(sys.modules[module], member)
            # Each class and function of the script has "__main__" among its strings.
            if name != "__main__":
                yield sys.modules.get(name)
        for user_module in self._users_modules:
            namespace = _globals(user_module)
            yield from (namespace[name] for name in self.names.intersection(namespace))

    @functools.cached_property
    def packages(self) -> set[str]:
        """The packages that the code uses, either itself or through a module of an installed package that it uses."""
        homes = {home_of(each) for each in self.objects.values()}
        for home in list(homes):
            module = sys.modules.get(home)
            if module is not None and not is_users(module):
                homes.update(map(home_of, list(_globals(module).values())))
        return {home.partition(".")[0] for home in homes}

    def through_modules(self) -> set[int]:
        """The ids of `objects`, and of all that an installed module, or one of the user's among them, leads to.

        That leaves out what only the script's own variables, its running functions and its other threads hold.
        """
        script = sys.modules.get("__main__")
        seen = {id(sys.modules), id(script), id(_globals(script)), *map(id, threading.enumerate())}
        level: list[Any] = [each for each in self._modules if not is_users(each)]
        level += self._users_modules
        level += [each.__globals__ for each in self.objects.values() if type(each) is FunctionType]
        while level:
            fresh = {id(each): each for each in level if id(each) not in seen and type(each) is not FrameType}
            seen.update(fresh)
            level = list(filter(gc.is_tracked, gc.get_referents(*fresh.values())))
        return seen.union(self.objects)


def _globals(module: object) -> dict[str, Any]:
    """A module's globals, read without waking a lazy module."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _referents(value: Any) -> list[Any]:
    parts = gc.get_referents(value)
    if issubclass(type(value), np.ndarray) and value.dtype == object:  # the collector does not see inside these
        parts += list(value.flat)
    return parts


def _mentioned(constant: object) -> Iterator[str]:
    """The names and short strings in some code, and in all that is defined inside it."""
    if isinstance(constant, CodeType):
        yield from constant.co_names
        yield from _mentioned(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for each in constant:
            yield from _mentioned(each)
    elif isinstance(constant, str) and len(constant) < _MAX_NAME:
        yield constant
