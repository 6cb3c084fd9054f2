"""Judges whether an env can share a process without its results showing it, from the code that it is made of."""

from __future__ import annotations

import dataclasses
import enum
import functools
import logging
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from envherd._runtime.serialization.importable import is_installed
from envherd._runtime.serialization.preload import home_of
from envherd._runtime.worker.inherit.reach import parts_of
from envherd._vector.worker.bytecode import Change, Uses, uses
from envherd._vector.worker.layers import attribute, attribute_values, layers

# Packages whose envs keep all their state in the instance.
_PACKABLE = ("gymnasium.envs.", "ale_py.", "minigrid.", "pettingzoo.", "mpe2.")
# Packages whose wrappers do too. Their code is read only for the global generators.
_WRAPPERS = frozenset(
    {
        "gymnasium",
        "ale_py",
        "minigrid",
        "pettingzoo",
        "mpe2",
        "supersuit",
        "envherd",
        "stable_baselines3",
        "sb3_contrib",
    }
)
# What the user's own wrappers may call.
_STATELESS = _WRAPPERS | frozenset(
    """builtins math cmath numpy cv2 PIL collections _collections itertools functools _functools operator _operator copy
    typing abc dataclasses reprlib enum time json re warnings logging""".split()  # noqa: SIM905
)
_MAY_DRAW = frozenset({"random", "torch", "scipy", "skimage", "sklearn", "pandas", "networkx"})
_PROCESS_WIDE = frozenset({"environ", "putenv", "chdir"})
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray, ContextVar)
_SKIPPED_METHODS = ("__init__", "__new__", "__post_init__", "__setstate__", "__setattr__", "__setitem__", "__delitem__")
_MAX_OBJECTS = 2000


@dataclasses.dataclass
class Hazards:
    """How an env reaches beyond its instance.

    Attributes:
        draws: it may draw from a global generator.
        other: it may change or read something else that is one for the whole process.
    """

    draws: bool = False
    other: bool = False


def is_known(env: Any) -> bool:
    """Whether the env itself, under its wrappers, is known to share a process safely."""
    declared = getattr(env, "metadata", {}).get("envherd_pack")
    if declared is not None:
        return bool(declared)
    # A process has only one pygame window.
    return type(env.unwrapped).__module__.startswith(_PACKABLE) and getattr(env, "render_mode", None) != "human"


def is_packable(env: Any, found: Hazards | None = None) -> bool:
    """Whether `num_workers="auto"` packs it."""
    if not is_known(env) or env.metadata.get("envherd_pack"):
        return is_known(env)
    found = found or hazards(env)
    return not (found.draws or found.other)


def _resolve(function: FunctionType, chain: list[str]) -> Any:
    value = function.__globals__.get(chain[0])
    for name in chain[1:]:
        if not isinstance(value, ModuleType | type) or not hasattr(value, name):
            break
        value = getattr(value, name)
    return value


def _package(value: Any) -> str:
    if isinstance(value, FunctionType):  # `functools.wraps` changes `__module__`, and so would hide a patch
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return str(
        getattr(value, "__module__", None) if isinstance(value, BuiltinFunctionType) else home_of(value)
    ).partition(".")[0]


def _owner(value: Any) -> Any:
    """What a method is bound to, or else the value. A config's `__getattr__` may raise, or make up an attribute."""
    owner = attribute(value, "__self__") if callable(value) else None
    return value if owner is None else owner


def _is_global_generator(value: Any) -> bool:
    owner = _owner(value)
    return owner is np.random or owner is np.random.random.__self__ or owner is random.random.__self__  # type: ignore[attr-defined]


def _may_change(value: Any, changes: Change) -> bool:
    """Whether changes of those kinds could be to this object, or to a container that it holds."""
    if callable(value) or isinstance(value, ModuleType | enum.Enum | logging.Logger | gymnasium.Space):
        return False
    if Change.CONTENTS in changes and any(isinstance(each, _CONTAINERS) for each in (value, *parts_of(value))):
        return True
    return Change.ATTRIBUTE in changes and (isinstance(value, _CONTAINERS) or attribute(value, "__dict__") is not None)


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """Without the function that Python 3.14 makes of a class's annotations."""
    return ((name, member) for name, member in vars(cls).items() if not name.startswith("__annotate"))


def _methods(cls: type) -> Iterator[tuple[str, Uses]]:
    """The user's own methods of a class, apart from those that construct an instance or stand for an assignment."""
    for base in cls.__mro__:
        for name, member in _members(base):
            for each in parts_of(member) if isinstance(member, property) else (member,):
                if isinstance(each, FunctionType) and _package(each) not in _STATELESS and name not in _SKIPPED_METHODS:
                    yield name, uses(each.__code__)


class _Reader:
    """Follows values to the code and the objects that they lead to.

    A value is *shared* if every env in the process has that same object. It may be read, but not changed.
    """

    def __init__(self, sharing_closures: bool) -> None:
        self.found, self._sharing_closures = Hazards(), sharing_closures
        self._seen: dict[tuple[int, bool], Any] = {}
        self._names: set[str] = set()
        self._mutating_methods: set[str] = set()  # of shared objects
        self._has_shared_container = self._helper_changes_arguments = False

    def conclude(self) -> Hazards:
        self.found.other |= any(name in self._names or name[:2] == "__" for name in self._mutating_methods)
        self.found.other |= self._has_shared_container and self._helper_changes_arguments
        return self.found

    def is_shared(self, value: Any) -> bool:
        return (id(value), True) in self._seen

    def globals_of(self, function: FunctionType, shared: bool = False) -> Iterator[tuple[Any, bool, Change]]:
        """The globals that a function uses, each with whether it is shared and how the function may change it."""
        shared |= self._is_one_for_all(function)
        for chain, changes in uses(function.__code__).chains:
            in_a_module = isinstance(function.__globals__.get(chain[0]), ModuleType | type)
            yield _resolve(function, chain), shared or in_a_module, changes

    def _is_one_for_all(self, function: FunctionType) -> bool:
        # Each factory's pickle brings its own copy of a script's globals, but a module's are one for all.
        return self._sharing_closures or vars(sys.modules.get(function.__module__, object)) is function.__globals__

    def read(self, value: Any, shared: bool) -> None:
        if (
            (id(value), shared) in self._seen
            or len(self._seen) > _MAX_OBJECTS
            or isinstance(value, str | bytes | int | float | None)
        ):
            return
        self._seen[id(value), shared] = value
        package = _package(value)
        if _is_global_generator(value) or package in _MAY_DRAW - {"random"} or value is random:
            self.found.draws = True
        elif isinstance(value, FunctionType):
            self._read_function(value, package, shared)
        elif isinstance(value, type):
            if package not in _STATELESS - _WRAPPERS:
                self._read_class(value, package)
        elif isinstance(value, ModuleType | BuiltinFunctionType):
            self.found.other |= package not in _STATELESS and package != "None"
        else:
            if shared:
                self._note_shared(value)
            if package not in _WRAPPERS and not isinstance(value, _GENERATORS):
                for part in parts_of(value):
                    self.read(part, shared)

    def _note_shared(self, value: Any) -> None:
        # A cached function hands every env the same result, which cannot be looked at without calling it.
        is_cached = hasattr(type(value), "cache_info") and _package(attribute(value, "__wrapped__")) not in _STATELESS
        self.found.other |= is_cached or isinstance(value, _GENERATORS) or hasattr(type(value), "__next__")
        self._has_shared_container |= isinstance(value, _CONTAINERS)
        if isinstance(value, gymnasium.Space):
            self._mutating_methods.update(("sample", "seed"))
        elif not isinstance(value, enum.Enum):
            self._mutating_methods.update(name for name, does in _methods(type(value)) if does.changes)

    def _read_class(self, cls: type, package: str) -> None:
        for name, member in _members(cls):
            if isinstance(member, FunctionType | classmethod | staticmethod | property):
                self.read(member, shared=True)
            elif package not in _WRAPPERS and name != "metadata" and name[:2] != "__":
                self.found.other |= isinstance(member, _CONTAINERS)
                if not callable(member):
                    self.read(member, shared=True)
        for base in cls.__bases__:
            self.read(base, shared=True)

    def _read_function(self, function: FunctionType, package: str, shared: bool) -> None:
        code = function.__code__
        if package in _STATELESS:
            if package in _WRAPPERS and "random" in code.co_names:
                self.found.draws |= any(_is_global_generator(value) for value, _, _ in self.globals_of(function))
            return
        if package in sys.stdlib_module_names:
            self.found.other = True
            return
        does = uses(code)
        self._names |= does.names
        self._helper_changes_arguments |= Change.CONTENTS in does.changes and "self" not in code.co_varnames
        self.found.draws |= bool(does.imported & _MAY_DRAW or ("numpy" in does.imported and "random" in code.co_names))
        self.found.other |= does.assigns or not does.imported <= _STATELESS
        for value, is_shared, changes in self.globals_of(function, shared):
            self.found.other |= is_shared and _may_change(value, changes)
            self.read(value, is_shared)
        # A function at the top of a module exists once, but each call of a factory makes its inner functions anew.
        shared |= self._sharing_closures or (self._is_one_for_all(function) and "<locals>" not in function.__qualname__)
        self.found.other |= shared and does.rebinds
        for part in parts_of(function):
            self.found.other |= shared and _may_change(part, does.changes)
            self.found.other |= self._sharing_closures and isinstance(part, list | dict | set | deque)
            self.read(part, shared)


def hazards(env: Any, factory: Any = None, sharing_closures: bool = False) -> Hazards:
    """What an env's classes, the functions and shared objects that its wrappers hold, and its factory may reach.

    With `sharing_closures` the factories were inherited and not unpickled, so they hold the very same objects.
    """
    reader, passed = _Reader(sharing_closures), set[int]()
    while isinstance(factory, functools.partial):
        factory = factory.func
    for function in _factory_functions(factory, 3):
        does = uses(function.__code__)
        reader.found.other |= does.assigns or not _PROCESS_WIDE.isdisjoint(does.names)
        passed.update(id(value) for value, shared, _ in reader.globals_of(function) if shared)
    for layer in layers(env):
        reader.read(type(layer), shared=True)
        for value in attribute_values(layer):
            shared = id(value) in passed or reader.is_shared(value)
            for _, does in _methods(type(layer)) if shared else ():
                held = Change.CONTENTS if Change.OWN_CONTENTS in does.changes else Change.NONE
                reader.found.other |= _may_change(value, does.changes | held)
            if (shared or callable(value)) and not isinstance(value, type) and _owner(value) is not layer:
                reader.read(value, shared)
    return reader.conclude()


def _factory_functions(function: Any, depth: int) -> Iterator[FunctionType]:
    """A factory and the user's functions that it calls."""
    if depth and isinstance(function, FunctionType) and not is_installed(function.__code__.co_filename):
        yield function
        for value in (*parts_of(function), *(_resolve(function, chain) for chain, _ in uses(function.__code__).chains)):
            yield from _factory_functions(value, depth - 1)
