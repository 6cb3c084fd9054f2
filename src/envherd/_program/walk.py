"""The one walk over the program's objects.

It runs none of their code: no property, `__getattr__`, `__eq__`, `__hash__` or `__iter__`, and no lazy import. So it
asks `type(value)` and never `isinstance`, and reads a container through the methods of its built-in base. Each read is
one call into C, so another thread cannot change the container halfway.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from envherd._program import program_thread

# Values of these types cannot change, and hold nothing else.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "not set"})()
CACHE: Any = type(functools.cache(len))
SEQUENCES = (list, tuple, collections.deque)
SETS = (set, frozenset)
COLLECTIONS = (*SEQUENCES, *SETS)
# A function, and what a class body can wrap one in.
FUNCTIONS = (types.FunctionType, classmethod, staticmethod, property)
MAX_PARTS = 2000

# A metaclass may define `__hash__` and `__eq__`, so types are looked up by their ids.
_ATOM_IDS = frozenset(map(id, ATOMS))
_CONTAINER_IDS = frozenset(map(id, (dict, list, tuple, set, frozenset)))
_NO_ATTRIBUTES: Mapping[str, Any] = types.MappingProxyType({})
_NATIVE_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# The attributes through which the built-in holders of functions show what they hold.
_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}
_DISALLOW_INSTANTIATION = 1 << 7
_PARTIAL = ("func", "args", "keywords")

mro: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
qualified_name: Callable[[type], str] = vars(type)["__qualname__"].__get__
_flags: Callable[[type], int] = vars(type)["__flags__"].__get__
_class_dict: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__


class Form(enum.Enum):
    """How an object holds a part."""

    ATTRIBUTE = enum.auto()
    KEY = enum.auto()
    POSITION = enum.auto()
    VARIABLE = enum.auto()  # of a closure, or of a generator that is under way
    DEFAULT = enum.auto()
    ARGUMENT = enum.auto()  # of a `functools.partial`
    RESULT = enum.auto()  # that a cache has for some arguments, or a context variable for none


class Part(NamedTuple):
    form: Form
    key: Any
    value: Any


def is_a(value: object, kinds: Any) -> bool:
    """As `isinstance`, which would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def is_atom(value: object) -> bool:
    return id(type(value)) in _ATOM_IDS


def is_plain(value: Any, is_address: Callable[[object], bool] | None = None, depth: int = 5) -> bool:
    """Whether it is atoms in small built-in containers. A number that points into this process's memory is not."""
    kind = type(value)
    if id(kind) in _ATOM_IDS:
        return kind is not int or is_address is None or not is_address(value)
    if not depth or id(kind) not in _CONTAINER_IDS or len(value) > MAX_PARTS:
        return False
    held = (*value, *value.values()) if kind is dict else value
    return all(is_plain(part, is_address, depth - 1) for part in held)


def in_class(cls: type, name: str) -> Any:
    """What a class or one of its bases stores under a name, or MISSING."""
    for base in mro(cls):
        if name in (members := _class_dict(base)):
            return members[name]
    return MISSING


def is_written_in_python(cls: type) -> bool:
    """A class with a native base has that one's `__new__`, and may hold more than its attributes show."""
    if _flags(cls) & _DISALLOW_INSTANTIATION:  # as a lock's class, which has no `__new__`, for only C code makes one
        return False
    return all(type(_class_dict(base).get("__new__")) is not types.BuiltinFunctionType for base in mro(cls)[:-1])


def namespace(value: Any) -> Mapping[str, Any]:
    """The `__dict__` of a module, a class, a function or an instance. It is empty if there is none."""
    kind = type(value)
    if kind is types.ModuleType:
        return value.__dict__  # type: ignore[no-any-return]
    if issubclass(kind, type):
        return _class_dict(value)
    if issubclass(kind, threading.local):
        return program_thread.call(lambda: dict(threading.local.__getattribute__(value, "__dict__")))
    for base in mro(kind):  # past any property of that name
        if type(descriptor := _class_dict(base).get("__dict__")) in _NATIVE_DESCRIPTORS:
            found = descriptor.__get__(value)  # type: ignore[union-attr]
            return found if is_a(found, dict) else _NO_ATTRIBUTES
    return _NO_ATTRIBUTES


def attributes(value: Any) -> dict[str, Any]:
    """A copy of what an object stores by name, in its `__dict__` and in its slots."""
    own = namespace(value)
    found = dict(dict.items(own)) if isinstance(own, dict) else own.copy()  # type: ignore[attr-defined]
    for base in mro(type(value)):
        members = _class_dict(base)
        for name, slot in list(members.items()) if "__slots__" in members else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # an empty slot
                    found[name] = slot.__get__(value)
    return found


def attribute(value: Any, name: str) -> Any:
    """One of `attributes`, or MISSING."""
    is_namespace = is_a(value, type | types.ModuleType)  # these have no slots, and are too large to copy
    return (namespace(value) if is_namespace else attributes(value)).get(name, MISSING)


def items(mapping: Any) -> list[tuple[Any, Any]]:
    """Those of a dict or of a subclass. An `OrderedDict` keeps its order apart from its dict."""
    return list((collections.OrderedDict if is_a(mapping, collections.OrderedDict) else dict).items(mapping))


def members(container: Any) -> list[Any]:
    """Those of a list, tuple, deque or set, or of a subclass."""
    base: Any = next(each for each in COLLECTIONS if is_a(container, each))
    return list(base.__iter__(container))


def parts(value: Any) -> Iterator[Part]:
    """What an object holds, by the names that a program would use. A function's globals are not among them."""
    kind = type(value)
    if kind is types.FunctionType:
        yield from _parts_of_function(value)
    elif issubclass(kind, dict):
        yield from (Part(Form.KEY, key, part) for key, part in items(value))
    elif issubclass(kind, COLLECTIONS):
        yield from (Part(Form.POSITION, place, part) for place, part in enumerate(members(value)))
    elif issubclass(kind, np.ndarray):
        plain = np.ndarray.view(value, np.ndarray)
        flat = plain.ravel().tolist() if plain.dtype.hasobject else ()
        yield from (Part(Form.POSITION, place, part) for place, part in enumerate(flat))
    else:
        yield from _parts_of_native(value)
    if namespace(value) is not value:  # as it is for a config with dots
        yield from (Part(Form.ATTRIBUTE, name, part) for name, part in attributes(value).items())


def closure(function: types.FunctionType) -> dict[str, Any]:
    """The variables that a function takes from the one around it, by name."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return found


def _parts_of_function(function: types.FunctionType) -> Iterator[Part]:
    code = function.__code__
    yield from (Part(Form.VARIABLE, name, held) for name, held in closure(function).items())
    last_first = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
    for name, default in (*reversed(list(last_first)), *(function.__kwdefaults__ or {}).items()):
        yield Part(Form.DEFAULT, name, default)


def _parts_of_native(value: Any) -> Iterator[Part]:
    """Of the holders that Python has written in C."""
    kind = type(value)
    for base, names in _WRAPPED.items():
        if issubclass(kind, base):
            yield from (Part(Form.ATTRIBUTE, name, _class_dict(base)[name].__get__(value)) for name in names)
    if issubclass(kind, functools.partial):
        function, positional, keywords = (_class_dict(functools.partial)[name].__get__(value) for name in _PARTIAL)
        yield Part(Form.ATTRIBUTE, "func", function)
        yield from (Part(Form.ARGUMENT, key, part) for key, part in (*enumerate(positional), *keywords.items()))
    elif kind is CACHE:
        yield from (Part(Form.RESULT, key, part) for key, part in cached(value))
    elif kind is contextvars.ContextVar:
        if (held := program_thread.call(lambda: value.get(MISSING))) is not MISSING:
            yield Part(Form.RESULT, (), held)
    elif kind is types.GeneratorType and value.gi_frame is not None:
        yield from (Part(Form.VARIABLE, name, part) for name, part in dict(value.gi_frame.f_locals).items())
    elif kind is types.CellType:
        yield from (Part(Form.ATTRIBUTE, "cell_contents", part) for part in gc.get_referents(value))
    elif kind is types.MappingProxyType:
        (mapping,) = gc.get_referents(value)
        yield from parts(mapping)
    elif (kind is types.BuiltinMethodType or kind is types.MethodWrapperType) and not is_a(
        value.__self__, types.ModuleType | None
    ):
        yield Part(Form.ATTRIBUTE, "__self__", value.__self__)


def cached(cache: Any) -> list[tuple[Any, Any]]:
    """The arguments and results of a function under `functools.lru_cache`. Only the garbage collector shows them."""
    held = [each for each in gc.get_referents(cache) if each is not namespace(cache)]
    table = next((each for each in reversed(held) if type(each) is dict), {})
    if cache.cache_info().maxsize is None:
        return items(table)
    # With a limit, the table holds links. The collector shows each link's key, and then its result.
    keys = {id(key) for key in list(table)}
    found = []
    rest = iter(held)
    for each in rest:
        if id(each) in keys:
            keys.remove(id(each))
            found.append((each, next(rest)))
    return found


def values(value: Any) -> list[Any]:
    return [part.value for part in parts(value)]


def referents(value: Any) -> list[Any]:
    """All that an object holds, without names. It also sees into native objects, and is much quicker than `parts`.

    It does not ask for an instance's `__dict__`, after which CPython 3.11 takes a slower way to each attribute.
    """
    found = gc.get_referents(value)
    if is_a(value, np.ndarray):  # the collector does not see into an array
        found += values(value)
    return found


class Walk:
    """Visits each object that some roots lead to, once, nearest first.

    Attributes:
        objects: what has been visited, by id. It holds them, so that no id comes again.
        is_complete: false if the limit has cut it short. What lies beyond is then unknown.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.objects: dict[int, Any] = {}
        self.is_complete = True

    def add(self, roots: Iterable[Any], leads_to: Callable[[Any], Iterable[Any]]) -> Walk:
        """`leads_to` is not kept. As a method of the walk's owner, it would make a cycle that holds every object."""
        queue = collections.deque(roots)
        while queue:
            value = queue.popleft()
            if id(value) in self.objects or id(type(value)) in _ATOM_IDS:
                continue
            # Code is always followed. There is only so much of it, and it leads to the globals.
            if len(self.objects) >= self._limit and not is_a(value, types.FunctionType | type | types.ModuleType):
                self.is_complete = False
                continue
            self.objects[id(value)] = value
            queue.extend(leads_to(value))
        return self


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """For a look that makes many objects. Once torch is loaded, each full collection takes a tenth of a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
