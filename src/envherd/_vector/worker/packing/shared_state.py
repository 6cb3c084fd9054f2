"""Follows an env's code and objects to all that it can reach and that other envs in its process would have too.

Shared are a module's globals, a class's attributes, and the defaults and closures of functions that exist only once.
Nothing here asks what the code does with a shared object: if the object can change, it counts.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import io
import logging
import re
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from envherd._program import walk
from envherd._program.code import Uses, uses
from envherd._program.description import is_global_generator
from envherd._program.modules import home_of, is_users, is_users_class
from envherd._runtime.serialization import kept_globals, sharing
from envherd._runtime.serialization.pickling import ATOMS
from envherd._vector.worker.layers import attribute, attribute_values, layers
from envherd._vector.worker.packing.packages import KNOWN, STATELESS, WRAPPERS, package_of, stateful_use
from envherd._vector.worker.packing.process_settings import SETTER_NAMES

_MAX_OBJECTS = 20_000
_STANDARD = sys.stdlib_module_names - {"ctypes", "_ctypes"}
_CONSTANTS = (np.number, np.bool_, np.dtype, np.ufunc, enum.Enum, range, slice, re.Pattern, PurePath, logging.Logger)
# These hold others, and cannot be changed themselves.
_FIXED_HOLDERS = (tuple, frozenset, MethodType, functools.partial, classmethod, staticmethod, property)
_DESCRIPTORS = ("member_descriptor", "getset_descriptor", "_tuplegetter", "_abc_data", "cached_property")


class Named(NamedTuple):
    """An object, and the dotted name by which it was reached."""

    name: str
    value: Any


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in ATOMS or kind is object or issubclass(kind, _CONSTANTS) or kind.__name__ in _DESCRIPTORS:
        return True
    if kind is np.ndarray:
        return value.flags.owndata and not value.flags.writeable and not value.dtype.hasobject
    return is_global_generator(value)  # each env has its own


def _can_change(value: Any) -> bool:
    """For an object that is no constant, function, class or module. What it holds is judged separately."""
    kind = type(value)
    if issubclass(kind, _FIXED_HOLDERS) or (dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen):  # type: ignore[attr-defined]
        return False
    # Libraries have functions of types of their own, such as NumPy's dispatchers. A cache hands out shared results.
    is_library_function = callable(value) and isinstance(getattr(value, "__name__", None), str)
    wrapped = attribute(value, "__wrapped__")
    return not (is_library_function and package_of(value if wrapped is None else wrapped) in KNOWN)


def _parts(value: Any) -> list[Any]:
    """A partial's and a cache's own dicts do not count. Nor do a cache's keys, among which a method's has each env."""
    return walk.values(value) if type(value) in (functools.partial, walk.CACHE) else attribute_values(value)


class SharedState:
    """What some envs or factories can reach. Each attribute is in the order in which things were found.

    Attributes:
        names: by dotted name, each global that their code uses, as its namespace and its key there.
        classes: their classes, and those outside the known packages that they use.
        changeable: by id, the shared objects that can change.
        own: by id, the other objects that can change. They may have been handed in from somewhere shared.
        assigned: the shared names that their code assigns.
        unseen: the packages that they use and that were not looked into.
        calls_setters: their code names a function that is among `process_settings.SETTERS`.
    """

    def __init__(self) -> None:
        self.names: dict[str, tuple[Mapping[str, Any], str]] = {}
        self.classes: list[type] = []
        self.changeable: dict[int, Named] = {}
        self.own: dict[int, Named] = {}
        self.assigned: list[str] = []
        self.unseen: list[str] = []
        self.calls_setters = False
        self._finds_class = False
        self._assigns_elsewhere = False
        self._seen: dict[tuple[int, bool], Any] = {}  # with the objects, so that no id is used again
        self._queue: deque[tuple[Any, str, bool]] = deque()
        self._followed: set[str] = set()  # installed packages that an env's layers come from
        self._layers: set[int] = set()

    @property
    def is_complete(self) -> bool:
        return len(self._seen) < _MAX_OBJECTS

    def doubts(self) -> list[str]:
        """Where state may be shared although no name has been seen to change, as in a simulator's native code."""
        hidden = [name for name in self.unseen if name.partition(".")[0] not in _STANDARD]
        # To read an iterator is to change it, and only a file always shows that.
        kinds = ((name, type(value)) for name, value in self.changeable.values())
        hidden += [name for name, kind in kinds if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)]
        return [*self.assigned, *hidden, *([] if self.is_complete else ["objects that were not looked through"])]

    def add_env(self, env: Any) -> SharedState:
        stack = list(layers(env))
        self._layers.update(map(id, stack))
        self._followed.update(package_of(cls) for layer in stack for cls in type(layer).__mro__)
        for layer in stack:
            self.classes += (cls for cls in type(layer).__mro__ if package_of(cls) in WRAPPERS)
            name = type(layer).__qualname__
            self._queue.append((type(layer), name, True))
            is_known = package_of(layer) in WRAPPERS  # it only reads its data, but runs what it is given
            for part in _parts(layer):
                if not is_known or callable(part) or is_users_class(type(part)):
                    self._queue.append((part, f"an attribute of {name}", False))
        return self._follow()

    def add_factory(self, factory: Any) -> SharedState:
        # Each env gets its own copy of a pickled factory's closure, but an inherited one is the very same for all.
        self._queue.append((factory, "the factory", bool(sharing.inherited)))
        return self._follow()

    def add_users_modules(self) -> SharedState:
        for module in list(sys.modules.values()):
            if is_users(module):
                self._add_namespace(vars(module), home_of(module))
        return self._follow()

    def _add_namespace(self, namespace: Mapping[str, Any], owner: str) -> None:
        for key, value in list(namespace.items()):
            if not key.startswith("__"):
                self.names[f"{owner}.{key}"] = namespace, key
                self._queue.append((value, f"{owner}.{key}", True))

    def _follow(self) -> SharedState:
        while self._queue and self.is_complete:
            value, name, shared = self._queue.popleft()
            if type(value) in ATOMS or (id(value), shared) in self._seen or id(value) in self._layers:
                continue
            self._seen[id(value), shared] = value
            try:
                self._visit(value, name, shared)
            except Exception:  # a proxy that will not be looked at
                self.unseen.append(package_of(type(value)))
        if self._finds_class and self._assigns_elsewhere:  # as in `type(self.unwrapped).gravity = 5`
            self.assigned.append("an attribute of a class")
        return self

    def _may_look_into(self, value: Any, attributes: Sequence[str] = ()) -> bool:
        """False for known code. Also for code of an unknown package, or native code, which is then noted."""
        package = package_of(value)
        if package in KNOWN:
            self.unseen += filter(None, [stateful_use(value, attributes)])
            return False
        module = value if issubclass(type(value), ModuleType) else sys.modules.get(home_of(value))
        file = attribute(module, "__file__")
        is_native = type(value) is BuiltinFunctionType or (isinstance(file, str) and file.endswith((".so", ".pyd")))
        is_ours = is_users(sys.modules.get(package)) or is_users(module) or package not in sys.modules
        if is_native or not (is_ours or package in self._followed or package == "__main__"):
            self.unseen.append(package)
            return False
        return True

    def _visit(self, value: Any, name: str, shared: bool) -> None:
        kind = type(value)
        if kind is FunctionType:
            if self._may_look_into(value):
                self._visit_function(value, shared)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, ModuleType):
            if self._may_look_into(value):
                self._add_namespace(vars(value), home_of(value))
        elif kind is BuiltinFunctionType:
            if value.__self__ is None or isinstance(value.__self__, ModuleType):
                self._may_look_into(value)
            else:  # such as a list's `append`
                self._queue.append((value.__self__, name, shared))
        elif not _is_constant(value):
            self._visit_object(value, name, shared)

    def _visit_object(self, value: Any, name: str, shared: bool) -> None:
        kind = type(value)
        if _can_change(value):
            (self.changeable if shared else self.own)[id(value)] = Named(name, value)
        if _is_open(kind) or self._may_look_into(kind):
            self._queue.append((kind, name, True))
            self._queue.extend((part, name, shared) for part in _parts(value) if not walk.is_atom(part))

    def _visit_class(self, cls: type) -> None:
        self._queue.extend((base, base.__qualname__, True) for base in cls.__bases__)
        if self._may_look_into(cls):
            self.classes.append(cls)
            for key, member in class_members(cls):
                self._queue.append((member, f"{cls.__qualname__}.{key}", True))
                if isinstance(member, classmethod | FunctionType):
                    self._check_method(cls, member)
        elif package_of(cls) in WRAPPERS:  # the program may have patched it
            self._queue.extend((each, key, True) for key, each in class_members(cls) if type(each) is FunctionType)

    def _check_method(self, cls: type, method: Any) -> None:
        code = getattr(getattr(method, "__func__", method), "__code__", None)
        if code is not None and package_of(getattr(method, "__func__", method)) not in KNOWN:
            does = uses(code)
            if does.finds_class or isinstance(method, classmethod):
                self._check_assignments(does, cls, cls.__qualname__)

    def _note_class(self, value: Any) -> None:
        """Code that names the class of a known env or wrapper may assign to that too."""
        self._finds_class |= isinstance(value, type) and package_of(value) in WRAPPERS and hasattr(value, "step")

    def _check_assignments(self, does: Uses, holder: Any, name: str) -> None:
        """Code that holds a class, a module or a function, and assigns a name that this has, may assign it there."""
        self._note_class(holder)
        if isinstance(holder, type | ModuleType | FunctionType) and package_of(holder) not in KNOWN:
            spaces = holder.__mro__ if isinstance(holder, type) else (holder,)
            keys = {key for each in spaces if package_of(each) not in KNOWN for key in vars(each)}
            self.assigned += [f"{name}.{key}" for key in sorted(does.attributes & keys)]
            if does.dynamic:
                self.assigned.append(f"an attribute of {name}")

    def _visit_function(self, function: FunctionType, shared: bool) -> None:
        does = uses(function.__code__)
        self.calls_setters |= not SETTER_NAMES.isdisjoint(does.read)
        self._finds_class |= does.finds_class
        self._assigns_elsewhere |= does.assigns_elsewhere or does.dynamic
        namespace = function.__globals__
        module = str(namespace.get("__name__"))
        # A function that travels by value brings its own copy of a script's globals, each time that it is loaded.
        in_module = getattr(sys.modules.get(module), "__dict__", None) is namespace
        exists_once = shared or (in_module and "<locals>" not in function.__code__.co_name + function.__qualname__)
        self.assigned += [f"{module}.{name}" for name in does.assigned]
        if ["globals"] in does.chains:
            self.assigned.append(f"a global of {module}")
        if exists_once:
            self.assigned += [f"{name} in the closure of {function.__qualname__}" for name in does.rebound]
        for chain in does.chains:
            self._visit_global(namespace, chain, does, shared or in_module or kept_globals.is_kept(module, chain[0]))
        for imported in does.imported:
            if imported in sys.modules:
                self._queue.append((sys.modules[imported], imported, True))
            elif imported.partition(".")[0] not in STATELESS:
                self.unseen.append(imported.partition(".")[0])
        held = (part.value for part in walk.parts(function) if part.form is not walk.Form.VARIABLE)
        self._queue.extend((each, f"a default of {function.__qualname__}", exists_once) for each in held)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            label = f"{name} in the closure of {function.__qualname__}"
            if exists_once and name in does.rebound:
                self.changeable[id(cell)] = Named(label, cell)
            for content in attribute_values(cell):  # none, if the cell is empty
                self._queue.append((content, label, exists_once))
                if name != "__class__":  # which is there for `super()`
                    self._check_assignments(does, content, name)

    def _visit_global(self, namespace: Mapping[str, Any], chain: list[str], does: Uses, shared: bool) -> None:
        """Of a module, only the part that `chain` names is reached."""
        name = str(namespace.get("__name__"))
        for place, key in enumerate(chain, 1):
            value = namespace.get(key)
            name = f"{name}.{key}"
            if shared:
                self.names[name] = namespace, key
            self._check_assignments(does, value, name)
            if not issubclass(type(value), ModuleType):
                break
            if not self._may_look_into(value, chain[place:]):
                self._note_class(functools.reduce(walk.attribute, chain[place:], value))
                return
            name = home_of(value)
            namespace = vars(value)
            shared = True
        self._queue.append((value, name, shared))


def _is_open(kind: type) -> bool:
    """Whether instances of a library's class are plain holders of other objects."""
    holders = (dict, *walk.SEQUENCES, *walk.SETS, *_FIXED_HOLDERS)
    return issubclass(kind, holders) or package_of(kind) in ("types", "argparse", "functools")


def class_members(cls: type) -> list[tuple[str, Any]]:
    """Without Python's own bookkeeping, and without `metadata`, which every Gymnasium class has as a dict."""
    return [
        (key, member)
        for key, member in vars(cls).items()
        if key not in ("metadata", "_field_defaults")
        and not key.startswith("__annotate")
        and (not key.startswith("__") or type(member) is FunctionType)
    ]
