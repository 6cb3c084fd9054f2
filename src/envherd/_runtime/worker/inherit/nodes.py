"""Describes a value so that a worker can compare it with its own, part by part, and rebuild what differs."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import io
import random
import reprlib
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envherd._runtime.serialization import standalone
from envherd._runtime.serialization.pickling import ATOMS, PickledCode, goes_by_value
from envherd._runtime.serialization.preload import home_of
from envherd._runtime.worker.inherit.reach import parts_of

# PLAIN is atoms in built-in containers, and CODE is named by its signature. OBJECT is compared by its parts, and VALUE
# as a whole. A RESOURCE belongs to its process. DELETED stands for an attribute that the program may have deleted.
PLAIN, CONTAINER, OBJECT, CODE, VALUE, GENERATOR, RESOURCE, DELETED = range(8)
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "not set"})()
MAX_PARTS = 2000
CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, set, frozenset)}
CODE_TYPES = (
    types.FunctionType,
    types.BuiltinFunctionType,
    type,
    types.ModuleType,
    classmethod,
    staticmethod,
    property,
)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
# Values from these modules are no settings: they are type hints, or they are carried in another way.
_IGNORED = frozenset({"typing", "typing_extensions", "__future__", "logging", "weakref", "_weakrefset", "_abc", "abc"})
_IGNORED_LIBRARIES = ("absl.", "loguru.", "gin.")
_IGNORED_TYPES = (
    *(
        types.GenericAlias,
        types.UnionType,
        types.MemberDescriptorType,
        types.GetSetDescriptorType,
        functools.cached_property,
    ),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
)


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
        too_large: if only its size keeps it from having a payload, its `extent`.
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


def extent(value: Any) -> str:
    """As much as can be told of a large value at no cost."""
    if isinstance(value, np.ndarray):
        return f"of shape {value.shape}"
    return f"of length {len(value):,}" if type(value) in CONTAINERS.values() else "of some size"


def is_plain(value: Any, is_address: Callable[[object], bool] | None = None, depth: int = 5) -> bool:
    """Whether it is atoms in built-in containers. A number that points into this process's memory is not."""
    kind = type(value)
    if kind in ATOMS:
        return kind is not int or is_address is None or not is_address(value)
    if not depth or CONTAINERS.get(kind.__name__) is not kind or len(value) > MAX_PARTS:
        return False
    parts = (*value, *value.values()) if kind is dict else value
    return all(is_plain(part, is_address, depth - 1) for part in parts)


def holds_resource(value: Any) -> bool:
    """Whether its class declares that it has something to give back, by a finalizer or by `close`."""
    cls = type(value)
    return not issubclass(cls, type) and any(callable(getattr(cls, name, None)) for name in ("__del__", "close"))


def is_ignored(value: Any) -> bool:
    home = str(getattr(type(value), "__module__", ""))
    return home in _IGNORED or home.startswith(_IGNORED_LIBRARIES) or issubclass(type(value), _IGNORED_TYPES)


def own_attribute(holder: Any, name: str) -> Any:
    """One attribute of a module, class or instance, read without running any of its code; or MISSING."""
    if issubclass(type(holder), type | types.ModuleType | types.FunctionType):
        return vars(holder).get(name, MISSING)
    return (own_attributes(holder) or {}).get(name, MISSING)


def own_attributes(value: Any) -> dict[str, Any] | None:
    """An instance's attributes, read without running any of its code."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = None
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                found = {} if found is None else found
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def kind_of(value: Any, is_address: Callable[[object], bool] | None = None) -> int:
    kind: Any = type(value)
    if is_plain(value, is_address):
        return PLAIN
    if CONTAINERS.get(kind.__name__) is kind:
        return CONTAINER if len(value) <= MAX_PARTS else VALUE
    if issubclass(kind, CODE_TYPES):
        return CODE
    if issubclass(kind, GENERATORS) or type_name(value) == "torch._C.Generator":
        return GENERATOR
    if kind is int or issubclass(kind, io.IOBase | threading.local | threading.Thread):
        return RESOURCE
    custom = kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__
    if issubclass(kind, dict) or kind in (types.SimpleNamespace, object):
        return OBJECT
    if custom or hasattr(kind, "__setstate__") or issubclass(kind, enum.Enum | tuple | list | set | int | float | str):
        return OBJECT if dataclasses.is_dataclass(kind) else VALUE
    return VALUE if own_attributes(value) is None else OBJECT


def code_signature(value: Any, depth: int = 3) -> Any:
    """Equal for the same code, in two processes."""
    if issubclass(type(value), types.ModuleType):
        return object.__getattribute__(value, "__dict__").get("__name__")
    if type(value) is types.FunctionType and depth:
        code = value.__code__
        cells = list(parts_of(value))[: len(value.__closure__ or ())]
        held = [repr(each) if type(each) in ATOMS else code_signature(each, depth - 1) for each in cells]
        return value.__globals__.get("__name__"), code.co_name, code.co_firstlineno, *held
    if issubclass(type(value), classmethod | staticmethod | property) and depth:
        return type(value).__name__, *(code_signature(part, depth - 1) for part in parts_of(value))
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


def sketch(node: Node) -> str:
    """A few words for a value."""
    if node.kind == PLAIN:
        return reprlib.repr(node.signature)
    if node.kind == CODE:
        return "code"
    return f"a {node.signature.removeprefix('builtins.')} {node.too_large}".rstrip()
