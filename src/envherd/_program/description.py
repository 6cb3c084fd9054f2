"""Describes objects in a form that two processes can compare, and finds where two descriptions differ.

A description is a graph with a node for each object, so cycles and shared parts cost nothing more. It holds only
text and numbers. Where it stops short, the node says UNKNOWN, and that differs from everything.
"""

from __future__ import annotations

import array
import collections
import contextlib
import datetime
import decimal
import enum
import functools
import gc
import hashlib
import io
import itertools
import marshal
import math
import pathlib
import random
import re
import socket
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

import numpy as np

from envherd._program import walk
from envherd._program.modules import home_of, is_at_home
from envherd._program.walk import MISSING, Form, is_a, is_atom

# DATA is a value without parts, and a TABLE is a long container that is told by a digest. A HOLDER is told by its
# parts. CODE is told by its name, and by its parts too. A HANDLE has something to give back, such as a file. Of a
# NATIVE object only C code sees the state.
DATA, TABLE, HOLDER, CODE, GENERATOR, HANDLE, NATIVE, UNKNOWN = range(8)
# The steps from a root to a node, each as a program would write it: (".options", "['rate']").
Path = tuple[str, ...]
# The step to a dict's keys, in their order.
ORDER = ".keys()"
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
CODE_TYPES = (
    types.FunctionType,
    types.BuiltinFunctionType,
    type,
    types.ModuleType,
    classmethod,
    staticmethod,
    property,
)

_GLOBAL_GENERATORS = [getattr(each, "__self__", each) for each in (random.getstate, np.random.get_state)]
_MAX_NODES = 100_000  # for each root
_MAX_TEXT = 60
_LONG = 100
_KEY_DEPTH = 4
# Native types whose own `repr` shows all of their state.
_VALUES = (
    *(bool, int, float, complex, str, bytes, bytearray, array.array, range, re.Pattern, itertools.count),
    *(decimal.Decimal, datetime.datetime, datetime.date, datetime.time, datetime.timedelta),
)
_ITERATORS = ("builtins", "itertools", "collections", "_collections")
_HANDLES: Any = (io.IOBase.__base__, socket.socket, threading.Thread)
# Values from these modules are type hints, or Python's own bookkeeping.
_IGNORED = frozenset({"typing", "typing_extensions", "__future__", "logging", "weakref", "_weakrefset", "_abc", "abc"})
_IGNORED_TYPES = (
    *(types.GenericAlias, types.UnionType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(functools.cached_property, ModuleSpec),
)
_NATIVE_HOLDERS = (
    *(dict, *walk.SEQUENCES, types.SimpleNamespace, types.MappingProxyType, types.MethodType),
    *(functools.partial, threading.local, walk.CACHE),
)
_STEPS = {
    Form.ATTRIBUTE: ".{}",
    Form.KEY: "[{}]",
    Form.POSITION: "[{}]",
    Form.VARIABLE: ".<variable {}>",
    Form.DEFAULT: ".<default {}>",
    Form.ARGUMENT: ".<argument {}>",
    Form.RESULT: "({})",
}


class DescribedObject(NamedTuple):
    """One object.

    Attributes:
        text: what it is, in words that are equal for equal objects.
        home: the module that defines it, or its class.
        parts: by the step that leads there, the number of each part's node.
    """

    kind: int
    text: str
    home: str = "builtins"
    parts: dict[str, int] | None = None


class Difference(NamedTuple):
    """The topmost place at which two descriptions part. None stands for a side that has nothing there."""

    root: Any
    path: Path
    ours: DescribedObject | None
    theirs: DescribedObject | None


class Description(NamedTuple):
    """`roots` has the number of each root's node, by the name that it was given."""

    roots: dict[Any, int]
    nodes: list[DescribedObject]

    def number_at(self, root: Hashable, path: Path) -> int | None:
        number = self.roots.get(root)
        for step in path:
            number = None if number is None else (self.nodes[number].parts or {}).get(step)
        return number

    def at(self, root: Hashable, path: Path) -> DescribedObject | None:
        number = self.number_at(root, path)
        return None if number is None else self.nodes[number]

    def below(self, node: DescribedObject) -> list[DescribedObject]:
        """A node, and all that it leads to."""

        def parts(holder: DescribedObject) -> list[DescribedObject]:
            return [self.nodes[number] for step, number in (holder.parts or {}).items() if step != ORDER]

        return list(walk.Walk(math.inf).add([node], parts).objects.values())


def agree(ours: DescribedObject | None, theirs: DescribedObject | None) -> bool:
    """Whether two nodes are the same, leaving their parts aside."""
    if ours is None or theirs is None:
        return ours is theirs
    return ours.kind != UNKNOWN and ours[:3] == theirs[:3]


def differences(ours: Description, theirs: Description, roots: Iterable[Hashable]) -> Iterator[Difference]:
    equal: set[tuple[int, int]] = set()  # pairs of nodes that agree, with all below them
    for root in roots:
        seen = set()
        is_equal = True
        queue: list[tuple[Path, int | None, int | None]] = [((), ours.roots.get(root), theirs.roots.get(root))]
        for path, left, right in queue:
            one = None if left is None else ours.nodes[left]
            other = None if right is None else theirs.nodes[right]
            if not agree(one, other):
                is_equal = False
                yield Difference(root, path, one, other)
            elif one and other and (pair := (left or 0, right or 0)) not in seen and pair not in equal:
                seen.add(pair)
                first = one.parts or {}
                second = other.parts or {}
                queue += (((*path, step), first.get(step), second.get(step)) for step in {**first, **second})
        if is_equal:
            equal |= seen


def is_ignored(value: Any) -> bool:
    return home_of(type(value)) in _IGNORED or is_a(value, _IGNORED_TYPES)


def holds_resource(value: Any) -> bool:
    """Whether its class declares that it has something to give back, by a finalizer or by `close`."""
    return not is_a(value, type) and any(callable(walk.in_class(type(value), name)) for name in ("__del__", "close"))


def is_generator(value: Any) -> bool:
    """Of random numbers."""
    return is_a(value, GENERATORS) or (home_of(value), walk.qualified_name(type(value))) == ("torch._C", "Generator")


def is_global_generator(value: Any) -> bool:
    return value is _GLOBAL_GENERATORS[0] or value is _GLOBAL_GENERATORS[1]


class Describer:
    """Makes one description.

    Attributes:
        objects: the object that each node stands for.
    """

    def __init__(self, is_closed: Callable[[str], bool], skips: Callable[[str], bool]) -> None:
        """Code from a module that `is_closed` is told by its name alone, and an object from one that it `skips`."""
        self._is_closed = is_closed
        self._skips = skips
        self.description = Description({}, [])
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        # The nodes whose parts are yet to be described.
        self._open: collections.deque[int] = collections.deque()

    def add(self, root: Hashable, value: Any, deep: bool = True) -> None:
        """A module's top-level class has its members described only as a root, and not where others refer to it."""
        nodes = self.description.nodes
        number = self.description.roots[root] = self._number(value, is_root=True) if deep else self._append(value)
        most = len(nodes) + _MAX_NODES
        while self._open:
            number = self._open.popleft()
            parts = None
            with contextlib.suppress(RuntimeError):  # another thread has changed it meanwhile
                parts = self._parts(self.objects[number]) if len(nodes) < most else None
            node = nodes[number]
            nodes[number] = node._replace(kind=UNKNOWN) if parts is None else node._replace(parts=parts)

    def _append(self, value: Any, node: DescribedObject | None = None) -> int:
        self.description.nodes.append(node or node_of(value))
        self.objects.append(value)
        return len(self.objects) - 1

    def _number(self, value: Any, is_root: bool = False) -> int:
        if is_atom(value):
            return self._append(value)
        is_nested = is_a(value, type) and "." in walk.qualified_name(value)  # so it is never a root
        if is_a(value, type) and not (is_root or is_nested) and is_at_home(value):
            return self._append(value)
        if id(value) not in self._numbers:
            number = self._numbers[id(value)] = self._append(value)
            node = self.description.nodes[number]
            is_shut = node.kind == CODE and (is_a(value, types.ModuleType) or self._is_closed(node.home))
            if node.kind in (HOLDER, HANDLE, CODE) and not is_shut and not self._skips(node.home):
                self._open.append(number)
            elif is_shut and type(table := walk.namespace(value).get("registry")) is types.MappingProxyType:
                # The code of a `singledispatch` function is Python's, but what is registered with it is not.
                self.description.nodes[number] = node._replace(parts={".registry": self._number(table)})
        return self._numbers[id(value)]

    def _parts(self, value: Any) -> dict[str, int]:
        found: dict[str, int] = {}
        keys = []
        for form, key, part in parts_of(value):
            step = _STEPS[form].format(_key_text(key) if form in (Form.KEY, Form.RESULT) else key)
            while step in found:  # two objects that read alike are keys of one dict
                step += "'"
            if form is Form.KEY:
                keys.append(step)
            found[step] = self._number(part)
        if len(keys) > 1:
            found[ORDER] = self._append(None, DescribedObject(DATA, _digest(repr(keys).encode(errors="replace"))))
        return found


def parts_of(value: Any) -> Iterator[walk.Part]:
    """Those that a description has."""
    parts = _of_enum(value) if is_a(value, enum.EnumMeta) else walk.parts(value)
    for part in (*parts, *_position(value)):
        if part.form is not Form.ATTRIBUTE or (type(part.key) is str and not is_bookkeeping(part.key, part.value)):
            yield part


def is_bookkeeping(name: str, value: Any) -> bool:
    """A special method counts, and so does what a decorator has wrapped. `__doc__` or `__slotnames__` does not."""
    return name[:2] == "__" == name[-2:] and not (callable(value) or name == "__self__")


def _of_enum(cls: Any) -> Iterator[walk.Part]:
    """Its members by their names, and not through the tables in which `enum` keeps them."""
    own = {**walk.attributes(cls), **walk.namespace(cls).get("_member_map_", {})}
    is_a_table = re.compile("_[^_].*[^_]_").fullmatch
    return (walk.Part(Form.ATTRIBUTE, name, part) for name, part in own.items() if not is_a_table(name))


def _position(value: Any) -> Iterator[walk.Part]:
    """How far an iterator has come."""
    if type(value) is types.GeneratorType:
        yield walk.Part(Form.ATTRIBUTE, "gi_frame.f_lasti", value.gi_frame and value.gi_frame.f_lasti)
        # A loop's iterator is in no variable.
        held = (each for each in gc.get_referents(value, value.gi_frame) if _is_native_iterator(each))
        yield from (walk.Part(Form.POSITION, place, part) for place, part in enumerate(held))
    elif _is_native_iterator(value):
        yield from (walk.Part(Form.POSITION, place, part) for place, part in enumerate(_reduced(value) or ()))


def _is_native_iterator(value: Any) -> bool:
    return home_of(value) in _ITERATORS and walk.in_class(type(value), "__next__") is not MISSING


def _reduced(iterator: Any) -> tuple[Any, ...] | None:
    """Its arguments and its state, as `pickle` would store them. From Python 3.14 on, `itertools` gives none."""
    with warnings.catch_warnings(), contextlib.suppress(TypeError):
        warnings.simplefilter("ignore", DeprecationWarning)
        return tuple(iterator.__reduce__()[1:])
    return None


def node_of(value: Any) -> DescribedObject:
    """Without its parts."""
    if is_atom(value):
        return DescribedObject(DATA, _value_text(value))
    try:
        return DescribedObject(*_kind_and_text(value), _home(value))
    except Exception:  # such as a tensor on a device that is gone
        return DescribedObject(UNKNOWN, f"a {walk.qualified_name(type(value))}")


def _home(value: Any) -> str:
    """The module that defines a value. A function goes by its globals: `functools.wraps` could hide a patch."""
    if type(value) is types.FunctionType:
        return str(value.__globals__.get("__name__"))
    return str(value.__module__ or "builtins") if type(value) is types.BuiltinFunctionType else home_of(value)


def _kind_and_text(value: Any) -> tuple[int, str]:
    kind = type(value)
    if issubclass(kind, CODE_TYPES):
        return CODE, _code_text(value)
    name = f"a {walk.qualified_name(kind)}"
    if issubclass(kind, (dict, *walk.COLLECTIONS)):
        return _container(value, name)
    if is_ignored(value) or home_of(kind) == "ctypes":
        return NATIVE, name
    if issubclass(kind, np.ndarray):
        plain = np.ndarray.view(value, np.ndarray)
        return (HOLDER, name) if plain.dtype.hasobject else (DATA, _array_text(plain))
    if issubclass(kind, enum.Enum):
        return HOLDER, f"{walk.qualified_name(kind)}.{walk.attributes(value).get('_name_')}"
    if issubclass(kind, np.generic):
        return DATA, _value_text(np.generic.item(value)) if not issubclass(kind, np.void) else name
    if issubclass(kind, _VALUES):
        return DATA, _value_text(value)
    if issubclass(kind, pathlib.PurePath | np.dtype):
        return DATA, _short(pathlib.PurePath.__str__(value) if issubclass(kind, pathlib.PurePath) else str(value))
    if is_generator(value):
        return GENERATOR, f"{name} in state {_digest(_generator_state(value).encode())}"
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _tensor(value, name)
    if kind is types.GeneratorType:
        return HOLDER, name
    if issubclass(kind, _HANDLES) or holds_resource(value):
        return HANDLE, name
    if _is_native_iterator(value):
        return HOLDER if _reduced(value) is not None else UNKNOWN, name
    has_parts = issubclass(kind, _NATIVE_HOLDERS) or next(walk.parts(value), None) is not None
    is_empty = walk.is_written_in_python(kind)
    return HOLDER if has_parts or is_empty or home_of(value) == "_contextvars" else NATIVE, name


def _container(value: Any, name: str) -> tuple[int, str]:
    """A long one of plain values is told by a digest, which is thirty times as fast as a node for each."""
    if is_a(value, walk.SETS):  # its order differs between processes
        texts = sorted(map(_key_text, walk.members(value)))
        return TABLE, _short("{" + ", ".join(texts) + "}")
    entries = walk.items(value) if is_a(value, dict) else walk.members(value)
    if len(entries) > _LONG and not walk.attributes(value):
        with contextlib.suppress(ValueError):  # it holds something that is not built in
            # Version 2 does not show which objects are shared.
            chunks = (marshal.dumps(entries[at : at + _LONG], 2) for at in range(0, len(entries), _LONG))
            return TABLE, f"{name} of length {len(entries):,} ({_digest_of_all(chunks)})"
    return HOLDER, name


def _code_text(value: Any) -> str:
    if type(value) is types.FunctionType:
        return f"the function {value.__code__.co_name} of {_home(value)}, line {value.__code__.co_firstlineno}"
    if is_a(value, type):
        return f"the class {walk.qualified_name(value)}"
    if is_a(value, types.ModuleType):
        return f"the module {home_of(value)}"
    return f"the function {value.__qualname__}" if is_a(value, types.BuiltinFunctionType) else "a method"


def _value_text(value: Any) -> str:
    if is_a(value, int) and int.bit_length(value) > 1000:  # Python refuses to write a very long one in decimal
        return _short(int.__format__(value, "#x"))
    base: Any = next((each for each in _VALUES if is_a(value, each)), type(None))
    return _short(base.__repr__(value))


def _array_text(values: Any) -> str:
    digest = _digest(values.tobytes() if values.size < _LONG else np.ascontiguousarray(values).view(np.uint8).data)
    shown = values.tolist() if values.size <= 4 else f"of shape {values.shape}"
    return f"an array {shown} ({values.dtype}, {digest})"


def _tensor(tensor: Any, name: str) -> tuple[int, str]:
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu or tensor.layout != torch.strided:
        return NATIVE, name
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    digest = _digest(flat.view(torch.uint8).numpy().data if len(flat) else b"")
    return DATA, f"a tensor of shape {tuple(tensor.shape)} ({tensor.dtype}, {digest})"


def _generator_state(generator: Any) -> str:
    if is_a(generator, random.Random):
        return repr(random.Random.getstate(generator))
    if not is_a(generator, GENERATORS):
        return repr(generator.get_state().tolist())
    if is_a(generator, np.random.RandomState):
        state = np.random.RandomState.get_state(generator, legacy=False)
    else:
        state = (generator.bit_generator if is_a(generator, np.random.Generator) else generator).state
    with np.printoptions(threshold=sys.maxsize):
        return repr(state)


def _key_text(key: Any, depth: int = _KEY_DEPTH) -> str:
    """Equal for a key, or a member of a set, and its copy in another process."""
    if is_a(key, tuple | list):  # a cache keeps its arguments in a list
        return ", ".join(_key_text(each, depth - 1) for each in walk.members(key)) if depth else "..."
    node = node_of(key)
    if node.kind != HOLDER or is_a(key, enum.Enum) or not depth:
        return node.text
    fields = (f"{name}={_key_text(part, depth - 1)}" for name, part in walk.attributes(key).items() if is_atom(part))
    return _short(f"{walk.qualified_name(type(key))}({', '.join(fields)})")


def _short(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}... ({_digest(text.encode(errors='replace'))})"


def _digest(data: Any) -> str:
    return _digest_of_all([data])


def _digest_of_all(chunks: Iterable[Any]) -> str:
    found = hashlib.sha1(usedforsecurity=False)
    for chunk in chunks:
        found.update(chunk)
    return found.hexdigest()[:16]
