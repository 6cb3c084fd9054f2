"""Reads the user's code, to learn which of it, and which names, its workers may use."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from envherd._runtime.serialization.importable import is_installed, is_users

_MAX_ITEMS = 200
_MAX_OBJECTS = 50_000


def nested(code: CodeType) -> Iterator[CodeType]:
    """Some code, and all that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
        elif isinstance(constant, str) and len(constant) < 200:
            yield constant


def parts_of(value: Any) -> Iterable[Any]:
    """What a function, class or object leads to directly, apart from a function's globals."""
    if isinstance(value, FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                cells.append(cell.cell_contents)
        return *cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    if issubclass(type(value), type):
        return *vars(value).values(), *value.__bases__
    kind = type(value)
    if issubclass(kind, MethodType | classmethod | staticmethod):
        return value.__func__, getattr(value, "__self__", None)
    if issubclass(kind, property):
        return value.fget, value.fset
    if issubclass(kind, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if issubclass(kind, dict | list | tuple | set | frozenset):
        return list(itertools.islice(dict.values(value) if issubclass(kind, dict) else value, _MAX_ITEMS))
    try:
        return kind, *itertools.islice(object.__getattribute__(value, "__dict__").values(), _MAX_ITEMS)
    except (AttributeError, TypeError):
        return (kind,)


class Reach:
    """The user's own code that some values lead to. Installed code is not followed.

    Attributes:
        names: every name and short string in that code.
        functions: each function in it, as its file and first line.
        modules: the user's modules that it lies in or uses.
        objects: everything that was passed on the way, by id.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.names: set[str] = set()
        self.functions: set[tuple[str, int]] = set()
        self.modules: dict[str, ModuleType] = {}
        self.objects: dict[int, Any] = {}
        queue = list(roots)
        while queue:
            while queue and len(self.objects) < _MAX_OBJECTS:
                value = queue.pop()
                if id(value) not in self.objects:
                    self.objects[id(value)] = value
                    with contextlib.suppress(Exception):  # a proxy that will not be looked at
                        queue += self._visit(value)
            members = (vars(module) for module in self.modules.values() if len(self.objects) < _MAX_OBJECTS)
            found = (each[name] for each in members for name in self.names.intersection(each))
            queue = [value for value in found if id(value) not in self.objects]

    def _visit(self, value: Any) -> Iterable[Any]:
        if type(value) is str:  # perhaps an entry point, or Hydra's `_target_`
            words = re.fullmatch(r"([\w.]+)[:.](\w+)", value[:200])
            if words is None or words[1] not in sys.modules:
                return ()
            self.names.update(words.groups())
            return sys.modules[words[1]], vars(sys.modules[words[1]]).get(words[2])
        if issubclass(type(value), ModuleType):
            if is_users(value) and value.__name__ != "__main__":
                self.modules[value.__name__] = value
            return ()
        if issubclass(type(value), type):
            home = sys.modules.get(getattr(value, "__module__", ""))
            return (home, *parts_of(value)) if home is None or is_users(home) else ()
        if type(value) is not FunctionType or is_installed(value.__code__.co_filename):
            return parts_of(value)
        codes = list(nested(value.__code__))
        self.functions.update((code.co_filename, code.co_firstlineno) for code in codes)
        names = {name for code in codes for name in code.co_names}
        strings = [text for code in codes for text in _strings(code.co_consts)]
        self.names.update(names, strings)
        spaces = value.__globals__, sys.modules
        used = [space[name] for space in spaces for name in names if name in space]
        return *used, *strings, sys.modules.get(value.__module__), *parts_of(value)


def functions_in(module: ModuleType) -> Iterator[tuple[FunctionType, type | None]]:
    """The functions that a module defines, each with its class if it is a method."""
    queue: list[tuple[Any, type | None]] = [(value, None) for value in list(vars(module).values())]
    seen = set()
    for value, cls in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is FunctionType and value.__globals__ is vars(module):
            yield value, cls
        elif issubclass(type(value), type) and vars(value).get("__module__") == module.__name__:
            queue += ((member, value) for member in list(vars(value).values()))
        elif issubclass(type(value), FunctionType | classmethod | staticmethod | property):
            queue += ((part, cls) for part in parts_of(value))
