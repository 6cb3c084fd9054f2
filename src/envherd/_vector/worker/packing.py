"""Judges whether an env can share a process without its results showing it, from the code that it is made of."""

from __future__ import annotations

import dataclasses
import dis
import functools
import random
import sys
from collections import deque
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from envherd._runtime.serialization.importable import is_installed
from envherd._runtime.serialization.preload import home_of
from envherd._runtime.worker.inherit.ownership import MUTATORS
from envherd._runtime.worker.inherit.reach import nested, parts_of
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
    typing abc dataclasses enum time json re warnings logging""".split()  # noqa: SIM905
)
_MAY_DRAW = frozenset({"random", "torch", "scipy", "skimage", "sklearn", "pandas", "networkx"})
_PROCESS_WIDE = frozenset({"environ", "putenv", "chdir"})
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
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


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> tuple[list[tuple[list[str], bool]], set[str], bool]:
    """The dotted global names that some code uses, each with whether it may change that; its imports; and whether it
    assigns a global or a class's attribute."""
    chains: list[tuple[list[str], bool]] = []
    imported, assigns = set(), False
    for part in nested(code):
        steps = list(dis.get_instructions(part))
        stores_items = any(step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR") for step in steps)
        stores_attributes = any(step.opname == "STORE_ATTR" for step in steps)
        assigns |= stores_attributes and bool({"type", "__class__"} & set(part.co_names) or "cls" in part.co_varnames)
        for at, step in enumerate(steps):
            assigns |= step.opname == "STORE_GLOBAL"
            if step.opname == "IMPORT_NAME":
                imported.add(step.argval.partition(".")[0])
            elif step.opname == "LOAD_GLOBAL":
                rest = steps[at + 1 :]
                count = next(end for end, each in enumerate(rest) if each.opname not in ("LOAD_ATTR", "LOAD_METHOD"))
                chain = [step.argval, *(each.argval for each in rest[:count])]
                assigns |= rest[count].opname == "STORE_ATTR" or (
                    rest[count].opname in ("COPY", "DUP_TOP") and stores_attributes
                )
                chains.append((chain, stores_items or not MUTATORS.isdisjoint(chain[1:])))
    return chains, imported, assigns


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


class _Reader:
    def __init__(self, sharing_closures: bool) -> None:
        self.found, self._sharing_closures = Hazards(), sharing_closures
        self._seen: dict[int, Any] = {}

    def read(self, value: Any, shared: bool) -> None:
        """`shared` says that every env in the process has this same object."""
        if (
            id(value) in self._seen
            or len(self._seen) > _MAX_OBJECTS
            or isinstance(value, str | bytes | int | float | None)
        ):
            return
        self._seen[id(value)] = value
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
        elif shared and (isinstance(value, _GENERATORS) or hasattr(type(value), "__next__")):
            self.found.other = True
        elif package not in _WRAPPERS and not isinstance(value, _GENERATORS):
            for part in parts_of(value):
                self.read(part, shared)

    def _read_class(self, cls: type, package: str) -> None:
        for name, member in vars(cls).items():
            if isinstance(member, FunctionType | classmethod | staticmethod | property):
                self.read(member, shared=True)
            elif package not in _WRAPPERS and name != "metadata" and name[:2] != "__":
                self.found.other |= isinstance(
                    member, list | dict | set | deque | np.ndarray | np.random.Generator | random.Random
                )
        for base in cls.__bases__:
            self.read(base, shared=True)

    def _read_function(self, function: FunctionType, package: str, shared: bool) -> None:
        if package in _STATELESS:
            if package in _WRAPPERS and "random" in function.__code__.co_names:
                chains = _uses(function.__code__)[0]
                self.found.draws |= any(_is_global_generator(_resolve(function, chain)) for chain, _ in chains)
            return
        if package in sys.stdlib_module_names:
            self.found.other = True
            return
        chains, imported, assigns = _uses(function.__code__)
        # Each factory's pickle brings its own copy of a script's globals, but a module's are one for all.
        shared |= self._sharing_closures or vars(sys.modules.get(function.__module__, object)) is function.__globals__
        self.found.draws |= bool(
            imported & _MAY_DRAW or ("numpy" in imported and "random" in function.__code__.co_names)
        )
        self.found.other |= assigns or not imported <= _STATELESS
        for chain, changes in chains:
            value = _resolve(function, chain)
            self.found.other |= shared and changes and isinstance(value, list | dict | set | deque | np.ndarray)
            self.read(value, shared)
        for part in parts_of(function):
            self.found.other |= self._sharing_closures and isinstance(part, list | dict | set | deque)
            self.read(part, self._sharing_closures)


def hazards(env: Any, factory: Any = None, sharing_closures: bool = False) -> Hazards:
    """What an env's classes, the functions that its wrappers hold, and its factory may reach.

    With `sharing_closures` the factories were inherited and not unpickled, so they hold the very same objects.
    """
    reader = _Reader(sharing_closures)
    for layer in layers(env):
        reader.read(type(layer), shared=True)
        for value in attribute_values(layer):
            if callable(value) and not isinstance(value, type) and _owner(value) is not layer:
                reader.read(value, shared=False)
    while isinstance(factory, functools.partial):
        factory = factory.func
    for function in _factory_functions(factory, 3):
        names = {name for code in nested(function.__code__) for name in code.co_names}
        reader.found.other |= _uses(function.__code__)[2] or not _PROCESS_WIDE.isdisjoint(names)
    return reader.found


def _factory_functions(function: Any, depth: int) -> Iterator[FunctionType]:
    """A factory and the user's functions that it calls."""
    if depth and isinstance(function, FunctionType) and not is_installed(function.__code__.co_filename):
        yield function
        for value in (*parts_of(function), *(_resolve(function, chain) for chain, _ in _uses(function.__code__)[0])):
            yield from _factory_functions(value, depth - 1)
