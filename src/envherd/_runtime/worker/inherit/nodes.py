"""Describes a value so that a worker can compare it with its own, part by part, and rebuild what differs."""

from __future__ import annotations

import dataclasses
import enum
import io
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envherd._program import description, walk
from envherd._program.description import CODE_TYPES
from envherd._program.modules import home_of
from envherd._program.traits import Trait, having
from envherd._program.walk import MAX_PARTS, is_plain
from envherd._runtime.serialization import standalone
from envherd._runtime.serialization.pickling import ATOMS, PickledCode, goes_by_value

# PLAIN is atoms in built-in containers, and CODE is named by its signature. OBJECT is compared by its parts, and VALUE
# as a whole. A RESOURCE belongs to its process. DELETED stands for an attribute that the program may have deleted.
PLAIN, CONTAINER, OBJECT, CODE, VALUE, GENERATOR, RESOURCE, DELETED = range(8)
CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, set, frozenset)}
_ADAPTED_WHOLLY = having(Trait.ADAPTED_WHOLLY)


class Payload(NamedTuple):
    """A pickle, and the modules that loading it imports."""

    data: bytes
    needs: tuple[str, ...]

    @classmethod
    def of(cls, packed: PickledCode) -> Payload:
        homes = {name: sys.modules.get(name) for name in map(home_of, packed.code) if name not in standalone.MODULES}
        needs = (name for name, home in homes.items() if isinstance(home, types.ModuleType) and not goes_by_value(home))
        return cls(packed.data, tuple(needs))


class Node(NamedTuple):
    """One value.

    Attributes:
        signature: for PLAIN the value itself; otherwise what is equal for two values of one type, or for the same code.
        attributes, items: its parts, by name and by key or position. A key that is not plain is a Node too, and
            its signature is its `ObjectKey`.
        payload: what rebuilds it whole, if that can be done.
        identity: its id in the caller, so that what is one object there is one in a worker.
        too_large: only stored records have this.
    """

    kind: int
    signature: Any
    attributes: dict[str, Node] | None = None
    items: list[tuple[Any, Node]] | None = None
    payload: Payload | None = None
    identity: int = 0
    too_large: str = ""


def type_name(value: object) -> str:
    return f"{getattr(type(value), '__module__', '')}.{type(value).__qualname__}"


def is_ignored(value: Any) -> bool:
    return description.is_ignored(value) or home_of(type(value)).partition(".")[0] in _ADAPTED_WHOLLY


def kind_of(value: Any, is_address: Callable[[object], bool] | None = None) -> int:
    kind: Any = type(value)
    if is_plain(value, is_address):
        return PLAIN
    if CONTAINERS.get(kind.__name__) is kind:
        return CONTAINER if len(value) <= MAX_PARTS else VALUE
    if issubclass(kind, CODE_TYPES):
        return CODE
    if description.is_generator(value):
        return GENERATOR
    if kind is int or issubclass(kind, io.IOBase | threading.local | threading.Thread):
        return RESOURCE
    custom = kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__
    if issubclass(kind, dict) or kind in (types.SimpleNamespace, object):
        return OBJECT
    if custom or hasattr(kind, "__setstate__") or issubclass(kind, enum.Enum | tuple | list | set | int | float | str):
        return OBJECT if dataclasses.is_dataclass(kind) else VALUE
    return OBJECT if kind.__dictoffset__ or any("__slots__" in vars(base) for base in kind.__mro__) else VALUE


def code_signature(value: Any, depth: int = 3) -> Any:
    """Equal for the same code, in two processes."""
    if issubclass(type(value), types.ModuleType):
        return object.__getattribute__(value, "__dict__").get("__name__")
    if type(value) is types.FunctionType and depth:
        code = value.__code__
        cells = walk.closure(value).values()
        held = [repr(each) if type(each) in ATOMS else code_signature(each, depth - 1) for each in cells]
        return value.__globals__.get("__name__"), code.co_name, code.co_firstlineno, *held
    if issubclass(type(value), classmethod | staticmethod | property) and depth:
        return type(value).__name__, *(
            code_signature(part, depth - 1) for part in walk.values(value)[:2] if callable(part)
        )
    if issubclass(type(value), type | types.BuiltinFunctionType):
        return str(getattr(value, "__module__", None)), value.__qualname__
    return None


def equal(ours: Any, theirs: Any) -> bool:
    """Whether two values are the same, in type too."""
    if type(ours) is not type(theirs):
        return False
    try:
        if type(ours) in (list, tuple):
            return len(ours) == len(theirs) and all(map(equal, ours, theirs))
        if isinstance(ours, np.ndarray):
            return ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f")
        return bool(ours == theirs or (type(ours) is float and repr(ours) == repr(theirs)))
    except Exception:
        return False
