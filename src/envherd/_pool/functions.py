"""Pickles and loads the functions of tasks. Each side reuses a result while a new one would be the same."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from envherd._program.code import uses
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.pickling import ATOMS

_MAX_KEPT = 64
_MAX_LOADED = 16
_UNBOUND = object()


def _goes_by_name(value: object) -> bool:
    """Whether a module, class or function is pickled as a reference, whatever it holds."""
    if isinstance(value, BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    if not isinstance(value, ModuleType | FunctionType | type):
        return False
    home = sys.modules.get(value.__name__ if isinstance(value, ModuleType) else value.__module__)
    if home is None or not (home is value or vars(home).get(value.__name__) is value):
        return False
    return not pickling.goes_by_value(home)


class _Contents:
    """What went into a function's pickle, if all of it is of a kind whose changes can be seen cheaply."""

    def __init__(self) -> None:
        self._functions: dict[FunctionType, tuple[CodeType, object]] = {}
        self._bindings: list[tuple[dict[str, Any], str, object]] = []

    def add(self, value: object) -> bool:
        """Record a value. False if it could change unseen."""
        if type(value) in ATOMS or _goes_by_name(value):
            return True
        if type(value) is tuple:
            return all(map(self.add, value))
        if type(value) is not FunctionType or value.__closure__ or value.__kwdefaults__ or vars(value):
            return False
        if value in self._functions:
            return True
        self._functions[value] = value.__code__, value.__defaults__
        names = value.__globals__
        bindings = [(names, name, names.get(name, _UNBOUND)) for name in uses(value.__code__).globals]
        self._bindings += bindings
        return self.add(value.__defaults__) and all(each is _UNBOUND or self.add(each) for _, _, each in bindings)

    def unchanged(self) -> bool:
        for function, (code, defaults) in self._functions.items():
            if function.__code__ is not code or function.__defaults__ is not defaults or function.__dict__:
                return False
            if function.__kwdefaults__:
                return False
        for names, name, value in self._bindings:  # noqa: SIM110 - a generator would double the cost
            if names.get(name, _UNBOUND) is not value:
                return False
        return True


class FunctionPickler:
    """A function from `__main__` goes by value, and to pickle it takes longer than to run an empty task."""

    def __init__(self, pack: Callable[[object, str], pickling.PickledCode]) -> None:
        self._pack = pack
        self._kept: dict[object, tuple[_Contents | None, pickling.PickledCode | None]] = {}

    def dumps(self, function: object) -> pickling.PickledCode:
        contents: _Contents | None = None
        plain = type(function) in (FunctionType, BuiltinFunctionType, type)
        if plain:
            contents, data = self._kept.get(function) or (_Contents(), None)
            if contents is not None:
                if data and contents.unchanged():
                    return data
                contents = _Contents()
                contents = contents if contents.add(function) else None
        data = self._pack(function, "the task's function")
        # Closures and methods are not kept, because they could keep large objects alive.
        if plain and (contents is not None or getattr(function, "__closure__", True) is None):
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            self._kept[function] = contents, None if contents is None else data
        return data


class _Loaded(NamedTuple):
    """A function in a worker.

    Attributes:
        arrived: its globals, before any task had run.
        is_fixed: it holds nothing that a task could change in place, and no class that another pickle could.
    """

    function: Any
    arrived: dict[str, Any]
    is_fixed: bool


class FunctionLoader:
    """In a worker. Each task gets its own copy of all that its function holds.

    A global that a task assigns, as in `if env is None: env = make()`, is there for the next task of that function
    too, unless the program has changed anything that the function uses.
    """

    def __init__(self) -> None:
        self._loaded: dict[bytes, _Loaded] = {}

    def loads(self, data: bytes, before_loading: Callable[[], None]) -> Any:
        last = self._loaded.get(data)
        if last is not None and last.is_fixed:
            return last.function
        before_loading()
        function = pickle.loads(data)
        if type(function) is BuiltinFunctionType and _goes_by_name(function):
            self._keep(data, _Loaded(function, {}, is_fixed=True))
        elif type(function) is FunctionType and not function.__closure__:
            is_fixed = _Contents().add(function)
            self._keep(data, _Loaded(function, {} if is_fixed else dict(function.__globals__), is_fixed))
            if last is not None:
                now = last.function.__globals__
                assigned = (name for name, value in now.items() if last.arrived.get(name, _UNBOUND) is not value)
                function.__globals__.update({name: now[name] for name in assigned})
        return function

    def _keep(self, data: bytes, loaded: _Loaded) -> None:
        """It replaces any entry with the same code. That one is stale: the program has changed what it refers to."""
        code = getattr(loaded.function, "__code__", loaded.function)
        others = [pair for pair in self._loaded.items() if getattr(pair[1].function, "__code__", None) != code]
        self._loaded = dict([*others[-_MAX_LOADED:], (data, loaded)])
