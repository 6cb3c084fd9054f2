"""Sums up the description of an object in one number, to tell later, or in another process, whether it has changed."""

from __future__ import annotations

import contextlib
import enum
import gc
import io
import marshal
import pickle
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from envherd._program import accessors, code, description, reach, walk
from envherd._program.description import CODE, HANDLE, HOLDER, NATIVE, TABLE, UNKNOWN
from envherd._program.modules import home_of, is_users, is_users_class, is_users_function
from envherd._program.traits import Trait, having
from envherd._program.walk import MISSING, is_a

# A limit counts objects and their attributes. So many entries of a container, or bytes of an array, count as one.
_ENTRIES = 50
_BYTES = 2500
# All that the walk can be asked to read takes about a second.
WHOLE = 250_000
# The checksum of None, and of an object into which the walk cannot see. So it is no change if an env opens a window
# where it had None.
NOTHING = zlib.crc32(b"None")
_CONTAINERS = (dict, *walk.COLLECTIONS)
# What `marshal` writes in full, and in the same way in every process.
_SCALARS = frozenset(map(id, {*walk.ATOMS, *np.sctypeDict.values()} - {np.void, np.object_}))
_FLAT = _SCALARS.union(map(id, (list, tuple, dict, np.ndarray)))
_FLAT_DEPTH = 8
_GLOBAL = "the global "
_COMPILERS = having(Trait.GENERATES_CODE)

# By id: the classes whose instances have been found to be no more than their attributes, each with its checksum.
_plain_classes: dict[int, tuple[type, int]] = {}


class _TooLarge(Exception):
    pass


class Checksum:
    """Of one object and all that it holds. Classes and modules are told by their names.

    Attributes:
        number: the same for equal objects, whatever the limit. It says nothing unless `is_whole`.
        is_whole: false if the limit was passed, or if some part is known to have a state that cannot be read.
        has_native: some part is a library's handle, or keeps its state in C code. As a rule it counts as None.
        code: by id, the functions and classes that were met.
        modules: the user's modules that were met.
        stopped_at: the ids of the objects that were left shut.
    """

    def __init__(self, value: Any, is_shut: Callable[[Any], bool], limit: float = WHOLE) -> None:
        self._is_shut = is_shut
        self._left = limit
        self._done: dict[int, tuple[int, Any]] = {}  # it holds the objects, so that no id comes again
        self.number = 0
        self.is_whole = True
        self.has_native = False
        self.code: dict[int, Any] = {}
        self.modules: list[ModuleType] = []
        self.stopped_at: set[int] = set()
        try:
            self.number = self._of(value)
        except Exception:  # it is too large or too deep, or another thread has changed it meanwhile
            self.is_whole = False

    def _spend(self, objects: float) -> None:
        self._left -= objects
        if self._left < 0:
            raise _TooLarge

    def _of(self, value: Any) -> int:
        if walk.is_atom(value):
            data = marshal.dumps(value, 2)  # version 2 does not show which objects are shared
            return NOTHING if value is None else self._of_bytes(data, 1 / _ENTRIES)
        if id(value) in self._done:
            return self._done[id(value)][0]
        if self._is_shut(value):
            self.stopped_at.add(id(value))
            return NOTHING
        self._done[id(value)] = 0, value  # for a cycle
        number = self._of_object(value)
        self._done[id(value)] = number, value
        return number

    def _of_bytes(self, data: bytes, objects: float = 0) -> int:
        self._spend(objects + len(data) / _BYTES)
        return zlib.crc32(data)

    def _of_object(self, value: Any) -> int:
        kind = type(value)
        self._spend(1)
        self.code[id(kind)] = kind
        if id(kind) in _plain_classes:
            return self._of_instance(value)
        if (data := self._flat(value)) is not None:
            return self._of_bytes(data)
        if home_of(kind).partition(".")[0] in _COMPILERS and "__wrapped__" in walk.namespace(value):
            return self._of(walk.namespace(value)["__wrapped__"])  # all else is what has been compiled from that
        if issubclass(kind, type | FunctionType):
            self.code[id(value)] = value
        if kind is ModuleType and is_users(value):
            self.modules.append(value)
        if walk.in_class(kind, "__array__") is not MISSING and not is_users_class(kind):
            value = self._readable(value)
            kind = type(value)
            if kind is bytes:
                return self._of(value)
        node = description.node_of(value)
        is_env = node.kind == HANDLE and walk.in_class(kind, "step") is not MISSING
        if node.kind == NATIVE or (node.kind == HANDLE and not is_env and not is_users_class(kind)):
            return self._of_native(value)
        self.is_whole &= node.kind != UNKNOWN
        if node.kind == HOLDER and walk.is_written_in_python(kind) and not issubclass(kind, enum.Enum):
            _plain_classes[id(kind)] = kind, zlib.crc32(node.text.encode(errors="replace"))
            return self._of_instance(value)
        parts = []
        if issubclass(kind, walk.SETS):  # its order differs between processes
            return zlib.crc32(repr(sorted(self._of(each) for each in walk.values(value))).encode())
        if node.kind in (HOLDER, HANDLE, TABLE) or (node.kind == CODE and _is_open_code(value)):
            parts = [(self._of(key), self._of(part)) for _, key, part in description.parts_of(value)]
        return zlib.crc32(f"{node.text}{parts}".encode(errors="replace"))

    def _of_instance(self, value: Any) -> int:
        """For an object that is no more than its attributes. It takes a fifth of the time of `description.parts_of`."""
        held = walk.attributes(value)
        self._spend(len(held))
        data = self._flat(held) or repr([(name, self._of(part)) for name, part in held.items()]).encode()
        return zlib.crc32(data, _plain_classes[id(type(value))][1])

    def _flat(self, value: Any) -> bytes | None:
        """All of an array, or of plain data in built-in containers. It is read a level at a time, and all in C."""
        kind = type(value)
        if id(kind) not in _FLAT:
            if not issubclass(kind, _CONTAINERS) or walk.attributes(value):
                return None
            value = walk.items(value) if issubclass(kind, dict) else walk.members(value)
        level = [value]
        for _ in range(_FLAT_DEPTH):
            kinds = set(map(id, map(type, level)))
            arrays = [each for each in level if type(each) is np.ndarray] if id(np.ndarray) in kinds else ()
            if not kinds <= _FLAT or (arrays and any(each.dtype.hasobject for each in arrays)):
                return None
            if arrays and sum(each.nbytes for each in arrays) > self._left * _BYTES:
                raise _TooLarge
            level = [] if kinds <= _SCALARS else gc.get_referents(*level)
            self._spend(len(level) / _ENTRIES)
            if not level:
                with contextlib.suppress(ValueError):  # an array of dates, or one with gaps
                    if issubclass(kind, walk.SETS):
                        return b"".join(sorted(marshal.dumps(each, 2) for each in value))
                    return marshal.dumps(value, 2)
                break
        return None

    def _readable(self, array: Any) -> Any:
        """A library's array or table, such as a tensor or a `DataFrame`, in a form that the description can read."""
        if is_a(array, np.ndarray) or hasattr(array, "is_cpu"):
            self._spend(array.nbytes / _BYTES)
            return array if getattr(array, "is_cpu", True) else array.detach().cpu()
        self._spend(getattr(array, "size", 0) * 8 / _BYTES if isinstance(getattr(array, "size", 0), int) else 0)
        return pickle.dumps(array, 5)

    def _of_native(self, value: Any) -> int:
        """By what it shows all the same: a file its position, a buffer its bytes, and Python's own what they hold."""
        self.has_native = True
        if is_a(value, io.IOBase):
            is_read = not value.closed and value.readable() and value.seekable()
            return self._of(value.tell()) if is_read else NOTHING
        self.is_whole &= walk.in_class(type(value), "__next__") is MISSING  # to read an iterator is to change it
        with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
            self._spend(view.nbytes / _BYTES)
            return zlib.crc32(view.tobytes())
        if home_of(value).startswith("_") and home_of(value) in sys.stdlib_module_names:  # such as a `SimpleQueue`
            held = [each for each in walk.referents(value) if not is_a(each, type)]
            return self._of(held or None)
        return NOTHING


def _is_open_code(value: Any) -> bool:
    """Whether the parts of some code count. A library's function can hold an env's state only if it is a local one."""
    if type(value) is FunctionType:
        return is_users_function(value) or "<" in value.__code__.co_name + value.__qualname__
    return not is_a(value, type | ModuleType)


def _is_fixed(value: Any) -> bool:
    """Whether it is seen at a glance that nothing in it can change."""
    kind = type(value)
    if kind is FunctionType:
        held = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return not value.__dict__ and value.__code__.co_freevars in ((), ("__class__",)) and all(map(_is_fixed, held))
    if kind is np.ndarray:
        owns = not is_a(value.base, np.ndarray) or _is_fixed(value.base)
        return owns and not (value.flags.writeable or value.dtype.hasobject)
    if kind is tuple:
        return _SCALARS.issuperset(map(id, map(type, value)))
    return walk.is_atom(value) or issubclass(kind, type | ModuleType)


def _has_arguments(key: Any) -> bool:
    """A cache keeps a single number or text as it is."""
    return not is_a(key, tuple | list) or bool(key)


def _is_only_cache(value: Any) -> bool:
    """A cache is declared to give what it would compute, so full is as good as empty.

    Without arguments, it holds a singleton.
    """
    if type(value) is not walk.CACHE:
        return False
    keys = [key for key, _ in walk.cached(value)]
    return any(map(_has_arguments, keys)) if keys else not accessors.is_getter(value)


def module_of(name: str) -> str:
    """The module of a global, by the name that `Checksums` gives it. Empty for any other place."""
    return name.removeprefix(_GLOBAL).rpartition(".")[0] if name.startswith(_GLOBAL) else ""


class Checksums:
    """Takes those of named values again and again, and of the state that the user's code among them keeps elsewhere.

    That is in the globals which its functions use and the attributes of its classes. These are named in words, as
    "the global train.STEPS" and "the class attribute Bonus.total".

    Attributes:
        assigned: the names that this code may assign on objects other than `self`.
    """

    def __init__(self) -> None:
        self.assigned: set[str] = set()
        self._globals: dict[str, tuple[Mapping[str, Any], str]] = {}
        self._classes: dict[int, type] = {}
        self._users_classes: list[tuple[str, Mapping[str, Any]]] = []
        # By where each function was defined, its globals. A lambda may be made anew at each reset.
        self._functions: dict[tuple[str, int], object] = {}
        # A function that imports as it runs may get at more globals once more modules are loaded.
        self._importing: dict[tuple[str, int], FunctionType] = {}
        self._module_count = len(sys.modules)
        # Of a module that is held as a value, the user's functions can use any global that they mention.
        self._held_modules: dict[int, ModuleType] = {}
        self._mentioned: set[str] = set()
        # By name: a value that cannot change, with its checksum.
        self._fixed: dict[str, tuple[Any, Checksum]] = {}

    def meet(self, found: Iterable[Any]) -> None:
        """Have the state of these functions and classes read from now on."""
        for each in found:
            if type(each) is FunctionType:
                self._meet_function(each)
            elif id(each) not in self._classes:
                self._classes[id(each)] = each
                self.meet(walk.mro(each))
                if is_users_class(each):
                    self._users_classes.append((walk.qualified_name(each), walk.namespace(each)))

    def _meet_function(self, function: FunctionType) -> None:
        place = function.__code__.co_filename, function.__code__.co_firstlineno
        if self._functions.get(place) is function.__globals__:
            return
        self._functions[place] = function.__globals__
        if is_users_function(function):
            does = code.uses(function.__code__)
            if does.assigns_elsewhere or does.dynamic or "set_wrapper_attr" in does.read:
                self.assigned.update(code.mentioned(function.__code__))
            self._mentioned.update(name for name in code.mentioned(function.__code__) if name[:2] != "__")
            if reach.may_import(function):
                self._importing[place] = function
        self._add_globals(reach.variables(function))

    def _follow_modules(self) -> None:
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            for function in self._importing.values():
                self._add_globals(reach.variables(function))
        for members in map(vars, self._held_modules.values()):
            self._add_globals((members, key) for key in sorted(self._mentioned.intersection(members)))

    def _add_globals(self, variables: Iterable[tuple[Mapping[str, Any], str]]) -> None:
        for namespace, key in variables:
            name = f"{_GLOBAL}{namespace.get('__name__')}.{key}"
            # Each pickle of a script's code brings its own copy of the script's globals.
            if self._globals.setdefault(name, (namespace, key))[0] is not namespace:
                self._globals[f"{name} (a later copy)"] = namespace, key

    def _elsewhere(self) -> Iterator[tuple[str, Any]]:
        for name, (namespace, key) in list(self._globals.items()):
            yield name, namespace.get(key)
        for name, members in list(self._users_classes):
            for key, value in list(members.items()):
                if key[:2] != "__" or not description.is_bookkeeping(key, value):
                    yield f"the class attribute {name}.{key}", value

    def take(
        self,
        values: Iterable[tuple[str, Any]],
        is_shut: Callable[[Any], bool],
        limit: float = WHOLE,
        skipped: Collection[str] = (),
    ) -> dict[str, Checksum]:
        """`limit` holds for each name."""

        def is_left_shut(value: Any) -> bool:
            return _is_only_cache(value) or description.is_global_generator(value) or is_shut(value)

        found: dict[str, Checksum] = {}
        self._follow_modules()
        waiting = [*values, *self._elsewhere()]
        while waiting:
            known = len(self._globals) + len(self._users_classes)
            for name, value in waiting:
                fixed = self._fixed.get(name)
                if fixed is not None and fixed[0] is value and not (type(value) is FunctionType and value.__dict__):
                    found[name] = fixed[1]
                elif name not in skipped:
                    checksum = found[name] = Checksum(value, is_left_shut, limit)
                    self.meet(checksum.code.values())
                    self._held_modules.update((id(module), module) for module in checksum.modules)
                    if checksum.is_whole and _is_fixed(value):
                        self._fixed[name] = value, checksum
            self._follow_modules()
            has_grown = known != len(self._globals) + len(self._users_classes)
            waiting = [each for each in self._elsewhere() if each[0] not in found] if has_grown else []
        return found
