"""Reads the user's code, to learn which names its workers may use and which the program assigns."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from envherd._runtime.serialization.importable import is_installed, is_users
from envherd._runtime.system import program_thread

_MAX_ITEMS, _MAX_OBJECTS = 200, 50_000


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
        modules: the user's modules that it lies in or uses.
        objects: everything that was passed on the way, by id.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.names: set[str] = set()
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
        names = {name for code in codes for name in code.co_names}
        strings = [text for code in codes for text in _strings(code.co_consts)]
        self.names.update(names, strings)
        spaces = value.__globals__, sys.modules
        used = [space[name] for space in spaces for name in names if name in space]
        return *used, *strings, sys.modules.get(value.__module__), *parts_of(value)


@functools.lru_cache(maxsize=2048)
def _assigned_in(code: CodeType) -> frozenset[str]:
    marks = {"STORE_ATTR": "", "DELETE_ATTR": "del "}
    stored = [marks[each.opname] + each.argval for each in dis.get_instructions(code) if each.opname in marks]
    if "delattr" in code.co_names:
        stored += (f"del {name}" for name in _strings(code.co_consts) if name.isidentifier())
    dynamic = {"setattr", "vars", "__dict__", "exec"}.intersection(code.co_names)
    return frozenset([*stored, *(["*", *_strings(code.co_consts)] if dynamic else ())])


def assigned_by_program() -> set[str]:
    """The attribute names that the script, the notebook or the running functions assign; with "*" if any may be.

    One that they delete is there as "del name".
    """
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    codes = [value.__code__ for value in list(main.values()) if type(value) is FunctionType]
    codes += program_thread.running_code()
    own = (each for code in codes if not is_installed(code.co_filename) for each in nested(code))
    cells = "\n".join(cell for cell in main["_ih"] if type(cell) is str) if type(main.get("_ih")) is list else ""
    return assigned_in_text(cells).union(*map(_assigned_in, own))


def assigned_in_text(source: str) -> set[str]:
    names = re.findall(r"\.(\w+)\s*[-+*/|]?=[^=]", source)
    for line in re.findall(r"\bdel\s.*", source):
        names += (f"del {name}" for name in re.findall(r"\.(\w+)", line))
    return {*names, *["*"] * bool(re.search(r"\b(setattr|vars|globals|exec)\(|__dict__", source))}
