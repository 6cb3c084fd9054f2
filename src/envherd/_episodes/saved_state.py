"""Saves all that some objects hold, and puts it back in place.

Each object stays the same object, so two wrappers that share a table go on sharing it. What cannot be put back is
compared, and `put_back` says if it differs. The owner then makes its objects anew.

A *handle* is an object that cannot be pickled, such as a file, a socket or a lock. It stands for something outside
Python, which cannot be put back. So neither can the object that holds it: a client must not forget what it has sent.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import io
import logging
import math
import operator
import pathlib
import random
import sys
import types
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from envherd._episodes.cached_results import CachedResults
from envherd._program import description, reach, walk
from envherd._program.modules import is_users, is_users_class, is_users_function
from envherd._program.walk import MISSING
from envherd._runtime.serialization import pickling, sharing
from envherd._runtime.worker.randomness import generators
from envherd._runtime.worker.randomness.seeding import derive_seed, is_seeded
from envherd._vector.worker.layers import attribute_values

_WITHOUT_STATE = (
    *pickling.ATOMS,
    *(np.generic, np.dtype, np.ufunc, range, slice, enum.Enum, pathlib.PurePath, logging.Logger),
    *(types.ModuleType, types.MemberDescriptorType, types.GetSetDescriptorType),
    walk.CACHE,  # `CachedResults` looks after those of the user's functions
)
_CONTAINERS = (dict, *walk.SEQUENCES, *walk.SETS)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_CODE = (type, types.FunctionType, staticmethod, classmethod, property, functools.partial, *_METHODS)


class _Variable(NamedTuple):
    """A global, a closure's variable or a slot. The holder of a global is its namespace."""

    holder: Any
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    delete: Callable[[], object]

    def value(self) -> Any:
        try:
            return self.get()
        except (AttributeError, KeyError, ValueError):
            return MISSING

    def assign(self, value: Any) -> None:
        if value is MISSING:
            self.delete()
        else:
            self.set(value)


def _attribute(holder: Any, name: str) -> _Variable:
    accessors = object.__getattribute__, object.__setattr__, object.__delattr__
    return _Variable(holder, name, *(functools.partial(each, holder, name) for each in accessors))


def _global(namespace: dict[str, Any], name: str) -> _Variable:
    accessors: Any = operator.getitem, operator.setitem, operator.delitem
    return _Variable(namespace, name, *(functools.partial(each, namespace, name) for each in accessors))


def _class_attributes(kind: type) -> dict[str, Any]:
    """Without the data that Python itself keeps in a class."""
    members = walk.namespace(kind).items()
    return {name: each for name, each in members if name != "_abc_impl" and not description.is_bookkeeping(name, each)}


def _set_class_attributes(kind: type, attributes: dict[str, Any]) -> None:
    for name in _class_attributes(kind).keys() - attributes.keys():
        delattr(kind, name)
    for name, value in attributes.items():
        if vars(kind).get(name, MISSING) is not value:
            setattr(kind, name, value)


def _slots(kind: type) -> list[str]:
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [each for base in declaring for each in vars(base).values()]
    return [each.__name__ for each in members if isinstance(each, types.MemberDescriptorType)]


def _is_written_in_python(value: Any) -> bool:
    """Whether its attributes are all that it holds."""
    has_attributes = type(walk.namespace(value)) is dict or hasattr(type(value), "__slots__")
    return has_attributes and (isinstance(value, types.SimpleNamespace) or walk.is_written_in_python(type(value)))


def _entries(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, entries: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(entries) // 2
        for key, value in zip(entries[:count], entries[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(entries)
    else:
        container.extend(entries)


def _are_identical(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _memory_owner(array: np.ndarray[Any, Any]) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    base: Any = array.base
    return array if base is None else base.obj if isinstance(base, memoryview) else base


def is_generator(value: Any) -> bool:
    return isinstance(value, Space) or generators.kind_of(value) in ("Generator", "RandomState", "Random")


def _children(value: Any, with_globals: bool) -> Iterator[Any]:
    """What a value refers to. `with_globals` adds the globals and the classes of the user's own code."""
    if isinstance(value, _Variable):
        yield value.value()
    elif isinstance(value, type):
        if with_globals and is_users_class(value):
            yield from (*value.__bases__, *_class_attributes(value).values())
    elif isinstance(value, types.FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__, vars(value))
        yield from (_attribute(cell, "cell_contents") for cell in value.__closure__ or ())
        yield from (_global(*place) for place in (reach.variables(value) if with_globals else ()))
    elif isinstance(value, _CODE):
        yield from attribute_values(value)
    elif isinstance(value, np.ndarray):
        yield from value.flat if value.dtype.hasobject else [_memory_owner(value)]
    else:
        if isinstance(value, _CONTAINERS):
            yield from _entries(value)
        own = walk.namespace(value)
        yield from (type(value), own if type(own) is dict else None)
        yield from (_attribute(value, name) for name in _slots(type(value)))


def _module_data(module: types.ModuleType) -> Iterator[_Variable]:
    """The code that reads a module through an attribute does not show which variables it uses, so all of them count."""
    for name, value in list(vars(module).items()):
        if name[:2] != "__" and not walk.is_a(value, (types.ModuleType, *_CODE)):
            yield _global(vars(module), name)


def _is_users_cache(value: Any) -> bool:
    function = getattr(value, "__wrapped__", None) if type(value) is walk.CACHE else None
    return type(function) is types.FunctionType and is_users_function(function)


def _key(value: Any) -> object:
    return (id(value.holder), value.name) if isinstance(value, _Variable) else id(value)


def is_stateless(value: Any) -> bool:
    return value is MISSING or issubclass(type(value), _WITHOUT_STATE)


def reachable(root: object, without: Iterable[object] = (), with_globals: bool = False) -> dict[object, Any]:
    """All that an object holds, with the classes of all that, in the form in which `SavedState` takes `others`."""
    stops = set(map(id, without))

    def leads_to(value: Any) -> Iterable[Any]:
        if issubclass(type(value), (np.ndarray, _Variable, *_CODE)):
            found = [*_children(value, with_globals), *(value.__mro__ if isinstance(value, type) else ())]
        else:
            found = attribute_values(value)  # to ask for its `__dict__` would make a simulator slower
        return (each for each in found if not is_stateless(each) and id(each) not in stops)

    return {_key(each): each for each in walk.Walk(math.inf).add([root], leads_to).objects.values()}


class _Part(NamedTuple):
    """The contents of one object, without those of the objects in it.

    Attributes:
        put_back: None if it can only be compared.
        entries: the objects that are in it now.
    """

    is_same: Callable[[], bool]
    put_back: Callable[[], object] | None = None
    entries: Callable[[], list[Any]] = list

    def try_to_put_back(self) -> bool:
        if self.put_back is not None:
            with contextlib.suppress(Exception):  # a container may refuse, as a frozen config does
                self.put_back()
                return True
        return False


_UNKNOWN = _Part(lambda: False)


def _entries_part(entries: Callable[[], list[Any]], put_back: Callable[[], object]) -> _Part:
    saved = entries()
    return _Part(lambda: _are_identical(entries(), saved), put_back, entries)


def _have_equal_bytes(this: np.ndarray[Any, Any], that: np.ndarray[Any, Any]) -> bool:
    if this.nbytes < sharing.LARGE or this.itemsize not in (1, 2, 4, 8) or this.dtype.hasobject:
        return this.tobytes() == that.tobytes()
    return np.array_equal(np.asarray(this).view(f"u{this.itemsize}"), np.asarray(that).view(f"u{this.itemsize}"))


def _copy_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Workers share the memory of a large array that the program sent. A copy in each would undo that."""
    stored = sharing.as_stored(array)
    return stored if stored is not None and _have_equal_bytes(array, stored) else array.copy()


def _array_part(array: np.ndarray[Any, Any]) -> _Part:
    saved = _copy_of(array)
    return _Part(lambda: _have_equal_bytes(array, saved), lambda: np.copyto(array, saved))


def _copy_of_tensor(data: Any) -> Any:
    if data.is_cpu and not data.untyped_storage().resizable():  # as one is that was loaded from a stored array
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no form for it
            return sys.modules["torch"].from_numpy(_copy_of(data.numpy()))
    return data.clone()


def _tensor_part(tensor: Any) -> _Part:
    """`tensor.data = ...` gives a tensor other memory, as `vector_to_parameters` does."""
    data = tensor.data
    saved = _copy_of_tensor(data)
    gradient = tensor.grad if tensor.is_leaf else None

    def is_same() -> bool:
        has_gradient = tensor.is_leaf and tensor.grad is not None
        return tensor.data_ptr() == data.data_ptr() and not has_gradient and bool(data.equal(saved))

    def put_back() -> None:
        if not data.equal(saved):
            data.copy_(saved)
        tensor.data = data
        if tensor.is_leaf:
            tensor.grad = None if gradient is None else gradient.clone()

    return _Part(is_same, put_back)


def _pickled(value: Any) -> bytes | None:
    try:
        return pickling.dumps(value)
    except Exception:
        return None


class SavedState:
    """The state of some objects, and of all that they refer to.

    Attributes:
        has_handle: there is a handle among them.
    """

    def __init__(self, roots: Iterable[Any], others: Mapping[object, Any], with_globals: bool = True) -> None:
        """It leaves out `others`, which are from `reachable`, and whatever only they refer to.

        `with_globals` includes the globals that the user's functions name, and the attributes of the user's classes.
        """
        self._others = others
        self._with_globals = with_globals
        self._seen: dict[object, Any] = {}
        self._parts: list[_Part] = []
        self._generators: list[Callable[[int], object]] = []
        self._caches: dict[Any, CachedResults] = {}
        self.has_handle = False
        roots = list(roots)
        self._roots = set(map(id, roots))
        try:
            for root in roots:
                self._save(root)
        except Exception:  # it is nested too deeply, or is a container of a kind that cannot be listed
            self._parts = [_UNKNOWN]

    def _save(self, value: Any) -> bool:
        """Returns whether the value is a handle, or holds one."""
        key = _key(value)
        if self._with_globals and _is_users_cache(value):
            self._caches[value] = CachedResults.of(value, self._save_result)
        if is_stateless(value) or key in self._seen or key in self._others:
            return False
        self._seen[key] = value
        if is_generator(value):
            self._save_generator(value)
            return False
        if isinstance(value, np.ndarray) and not self._is_ours(value):
            return False
        first = len(self._parts)
        is_handle = self._save_contents(value)
        self.has_handle |= is_handle
        holds_handle = sum(map(self._save, self._held_by(value))) > 0 or is_handle
        if isinstance(value, _CODE) or key in self._roots:
            return False
        if holds_handle and not isinstance(value, _CONTAINERS):
            self._parts[first:] = [_Part(part.is_same) for part in self._parts[first:]]
        return holds_handle

    def _held_by(self, value: Any) -> list[Any]:
        held = list(_children(value, self._with_globals))
        is_global = isinstance(value, _Variable) and type(value.holder) is dict  # `reach.variables` has looked into it
        if self._with_globals and not is_global:
            modules = [each for each in held if type(each) is types.ModuleType and is_users(each)]
            held += (variable for module in modules for variable in _module_data(module))
        return held

    def _save_result(self, result: Any) -> SavedState:
        return SavedState([(result,)], self._others, with_globals=False)  # in a tuple, for a root may hold a handle

    @property
    def can_change(self) -> bool:
        return bool(self._parts or self._generators)

    def _is_ours(self, array: np.ndarray[Any, Any]) -> bool:
        """A view of a simulator's memory is not, nor is an array that is shared with other processes."""
        owner = _memory_owner(array)
        is_private = isinstance(owner, np.ndarray | bytes | bytearray | sharing.PrivateMap)
        return array.flags.writeable and is_private and id(owner) not in self._others

    def _save_contents(self, value: Any) -> bool:
        """Returns whether the value is a handle."""
        parts = self._parts
        torch: Any = sys.modules.get("torch")
        if isinstance(value, _Variable):
            parts.append(_entries_part(lambda: [value.value()], functools.partial(value.assign, value.value())))
        elif isinstance(value, type):
            if self._with_globals and is_users_class(value):
                put_back = functools.partial(_set_class_attributes, value, _class_attributes(value))
                parts.append(_entries_part(lambda: _entries(_class_attributes(value)), put_back))
        elif isinstance(value, dict | list | deque | set):
            parts.append(_entries_part(lambda: _entries(value), functools.partial(_refill, value, _entries(value))))
        elif isinstance(value, np.ndarray):
            parts.append(_array_part(value))
        elif torch and isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta:
            if not (value.is_cpu and value.is_shared()):
                parts.append(_tensor_part(value))
        elif isinstance(value, (*_CODE, *_CONTAINERS)) or _is_written_in_python(value):
            pass
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            parts.append(_UNKNOWN)  # nothing shows how far it has got
        elif (data := _pickled(value)) is not None:
            parts.append(_Part(lambda: _pickled(value) == data))
        else:
            return True
        return False

    def _save_generator(self, generator: Any) -> None:
        """Before each episode, one that was built from a seed gets its first state back.

        Any other is seeded from the episode's seed, for its first state differs between processes.
        """
        if isinstance(generator, Space | random.Random):  # neither shows whether it was given a seed
            self._generators.append(generator.seed)
            return
        kind = generators.kind_of(generator)
        assert kind is not None
        bits = generator._bit_generator if kind == "RandomState" else generator.bit_generator
        is_unseeded = not is_seeded(bits)
        saved = generators.state_of(generator, kind)

        def seed(number: int) -> None:
            seeded = generators.state_of(type(bits)(number), "BitGenerator") if is_unseeded else {}
            generators.set_state(generator, kind, {**saved, **seeded})

        self._generators.append(seed)

    def seed(self, *entropy: int) -> None:
        """Set the random generators, which `is_same` and `put_back` leave out."""
        for place, seed in enumerate(self._generators):
            with contextlib.suppress(NotImplementedError):  # a space of the user's own may not take a seed
                seed(derive_seed(*entropy, spawn_key=(place,)))
        for results in self._caches.values():
            results.seed(*entropy, 2)  # apart from the generators above

    def is_same(self) -> bool:
        caches = (results.is_same(cache, self._save_result) for cache, results in self._caches.items())
        return all(part.is_same() for part in self._parts) and all(caches)

    def put_back(self) -> bool:
        """Returns False if a change could not be undone, or if a new handle was dropped and may need closing."""
        changed = [part for part in self._parts if not part.is_same()]
        entries = (each for part in changed for each in part.entries())
        new = [each for each in entries if not is_stateless(each) and id(each) not in self._seen]
        dropped_handle = bool(new) and SavedState(new, ChainMap(self._seen, self._others), False).has_handle  # type: ignore[arg-type]
        is_back = not dropped_handle
        for part in changed:
            is_back &= part.try_to_put_back()
        for cache, results in self._caches.items():
            results.put_back(cache, self._save_result)
        return is_back
