"""Checksums of all that the env holds, and of the classes and globals that the user's code among that uses.

The rules and the limits are those of `_vector/replay/attributes.py`, whose code needs a newer Python and envherd.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import io
import logging
import marshal
import os
import random
import sys
import types
import zlib
from typing import Any, Iterator

from envherd._external.far.codec import np
from envherd._external.far.generators import find_generators
from envherd._external.far.spaces import LIBRARIES

# A limit counts objects. So many entries of a container, or bytes of an array, count as one.
_ENTRIES = 50
_BYTES = 2500
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_SPACES = ("action_space", "observation_space")
_UNCOMPARED = ("spec", "_cached_spec", "_np_random_seed", *_SPACES)
_HEAP_AND_BASE_TYPE = 1 << 9 | 1 << 10  # the flags that a `class` statement sets
_STANDARD = (os.path.join(os.path.dirname(os.__file__), ""), os.path.join(sys.base_exec_prefix, "DLLs", ""))


@functools.lru_cache(maxsize=None)
def _owner(module: str) -> str:
    """Whose a module is: "python", "package" or "user"."""
    package = module.partition(".")[0]
    file = str(inspect.getattr_static(sys.modules.get(package), "__file__", None))
    file = str(inspect.getattr_static(sys.modules.get(module), "__file__", None) or file)
    if package in LIBRARIES or "site-packages" in file or "dist-packages" in file:
        return "package"
    return "python" if package in sys.builtin_module_names or file.startswith(_STANDARD) else "user"


def _is_native(kind: type) -> bool:
    has_own_new = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return has_own_new or kind.__flags__ & _HEAP_AND_BASE_TYPE != _HEAP_AND_BASE_TYPE


def _attributes(value: Any) -> dict[str, Any]:
    """With its slots. A `__getstate__` is not asked, for it may leave state out."""
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


class _FarChecksum:
    """Of one value.

    Attributes:
        number: the same whatever the limit. None if the limit was passed, or if some part hides its state.
        has_native: some part keeps its state in an installed package's native code, and counts as nothing.
        code: the user's functions and classes that were met.
    """

    def __init__(self, value: Any, shut: list[Any], limit: float) -> None:
        self._left = limit
        self._done = {id(each): (0, each) for each in shut}  # it holds the objects, so that no id comes again
        self.has_native = False
        self.code: list[Any] = []
        self.number: int | None = None
        with contextlib.suppress(Exception):
            self.number = self._of(value)
        self._done.clear()

    def _spend(self, objects: float) -> None:
        self._left -= objects
        if self._left < 0:
            raise OverflowError

    def _of(self, value: Any) -> int:
        if type(value) in _ATOMS:
            data = marshal.dumps(value, 2)  # version 2 does not show which objects are shared
            self._spend(1 / _ENTRIES + len(data) / _BYTES)
            return zlib.crc32(data)
        if id(value) not in self._done:
            self._spend(1)
            self._done[id(value)] = 0, value  # for a cycle
            numbers = [self._of(part) for part in self._parts(value)]
            if isinstance(value, (set, frozenset)):  # its order differs between processes
                numbers.sort()
            self._done[id(value)] = zlib.crc32(f"{type(value).__name__}{numbers}".encode()), value
        return self._done[id(value)][0]

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, set, frozenset, dict):
            self._spend(len(value) / _ENTRIES)
            parts = [*value, *value.values()] if kind is dict else value
            is_flat = kind not in (set, frozenset) and _ATOMS.issuperset(map(type, parts))
            return [marshal.dumps(parts, 2)] if is_flat else parts
        if issubclass(kind, (types.ModuleType, logging.Logger)):
            return []
        if issubclass(kind, type):
            self.code += (each for each in value.__mro__ if _owner(str(each.__module__)) == "user")
            return [value.__qualname__]
        if kind is types.FunctionType:
            if _owner(str(value.__globals__.get("__name__"))) == "user":
                self.code.append(value)
            elif "<" not in value.__code__.co_name + value.__qualname__:  # it exists once, so it is no env's
                return [value.__qualname__]
            held = [value.__defaults__, value.__kwdefaults__, vars(value), *gc.get_referents(*value.__closure__ or ())]
            return [value.__qualname__, *filter(lambda each: each is not None, held)]
        if np is not None and hasattr(kind, "__array__") and _owner(kind.__module__) != "user":
            self._spend(getattr(value, "nbytes", 0) / _BYTES)
            array = np.asarray(value.detach().cpu() if hasattr(kind, "detach") else value)
            content = list(array.flat) if array.dtype.kind == "O" else zlib.crc32(array.tobytes())
            return [f"{array.dtype.str}{array.shape}", content, *_attributes(value).values()]
        attributes = _attributes(value)
        return [kind, *attributes, *attributes.values(), *self._native_parts(value)]

    def _native_parts(self, value: Any) -> list[Any]:
        base = next(filter(_is_native, type(value).__mro__))
        if base is object:
            return []
        if isinstance(value, io.IOBase):
            return [value.tell()] if not value.closed and value.readable() and value.seekable() else []
        if base in (list, tuple, set, frozenset, dict):
            return [base(value)]
        # A cached function returns what it would compute anyway, so its cache is no state. But one that takes no
        # arguments is a way to hold a single shared object, which is.
        if hasattr(base, "cache_info"):
            return [value()] if value.cache_info().currsize and not inspect.signature(value).parameters else []
        if base is types.MethodType:
            return [value.__func__, value.__self__]
        owner = _owner(base.__module__)
        if owner == "python" or base.__module__.startswith("numpy."):
            with contextlib.suppress(TypeError, ValueError):
                reduced = value.__reduce_ex__(4)
                return (
                    [reduced] if isinstance(reduced, str) else [*reduced[1:3], *map(list, filter(None, reduced[3:5]))]
                )
        if hasattr(base, "__next__") or (owner == "user" and base.__module__ in sys.modules):
            raise TypeError("it hides its state")
        if owner == "python":  # such as a property. Pybind11's base class is in no module.
            held = [each for each in gc.get_referents(value) if not isinstance(each, type)]
            if held:
                return held
        self.has_native = True
        return []


class FarChecksums:
    """Takes them again and again. Globals and the attributes of classes are named in words."""

    def __init__(self) -> None:
        self._met: set[Any] = set()
        self._globals: dict[str, tuple[dict[str, Any], str]] = {}
        self._classes: dict[str, type] = {}
        # By layer and name: an array that cannot change, with its checksum.
        self._fixed: dict[tuple[int, str], tuple[Any, _FarChecksum]] = {}

    def _meet(self, code: Any) -> None:
        if isinstance(code, type):
            self._classes[f"{code.__module__}.{code.__qualname__}"] = code
        elif (code.__code__, id(code.__globals__)) not in self._met:
            self._met.add((code.__code__, id(code.__globals__)))
            names = list(_names(code.__code__))
            namespaces = [code.__globals__]
            for namespace in namespaces:  # it grows by the user's modules that the function may reach
                for name in names:
                    value = namespace.get(name, sys.modules.get(name))
                    if name in namespace:
                        self._globals[f"the far global {namespace['__name__']}.{name}"] = namespace, name
                    is_users = type(value) is types.ModuleType and _owner(value.__name__) == "user"
                    if is_users and not any(vars(value) is each for each in namespaces):
                        namespaces.append(vars(value))

    def _elsewhere(self) -> Iterator[tuple[str, Any]]:
        for name, (namespace, key) in self._globals.items():
            yield name, namespace.get(key)
        for name, kind in self._classes.items():
            for key, value in vars(kind).items():
                if key != "_abc_impl" and (key[:2] != "__" or isinstance(value, types.FunctionType)):
                    yield f"the far class attribute {name}.{key}", value

    def take(self, layers: list[Any], limit: float) -> dict[str, int | None]:
        """None stands for what is unknown. `limit` holds for each place."""
        shut = [*layers, *find_generators(layers).values(), *(getattr(layers[-1], name, None) for name in _SPACES)]
        shut += [vars(random)["_inst"], np and np.random.mtrand._rand]

        def read(place: int, name: str, value: Any) -> _FarChecksum:
            fixed = self._fixed.get((place, name))
            if fixed and fixed[0] is value and _is_fixed(value):
                return fixed[1]
            checksum = _FarChecksum(value, shut, limit)
            if checksum.number is not None and _is_fixed(value):
                self._fixed[place, name] = value, checksum
            for code in checksum.code:
                self._meet(code)
            return checksum

        found: dict[str, int | None] = {}
        for place, layer in enumerate(layers):
            is_users = bool(read(place, "__class__", type(layer)).code)
            # The libraries' own wrappers hold times and the episode's count, or what shows in the results.
            is_stock = layer is not layers[-1] and type(layer).__module__.partition(".")[0] in LIBRARIES
            for name, value in _attributes(layer).items():
                if name in _UNCOMPARED:
                    continue
                checksum = read(place, name, value)
                is_simulator = checksum.number is None or checksum.has_native  # the replay's results answer for it
                if is_users or checksum.code or not (is_stock or is_simulator):
                    numbers = found.get(name, 0), checksum.number  # two layers may use one name
                    found[name] = None if None in numbers else zlib.crc32(repr(numbers).encode())
        while waiting := [each for each in self._elsewhere() if each[0] not in found]:
            found.update({name: read(-1, name, value).number for name, value in waiting})
        return found


def _is_fixed(value: Any) -> bool:
    if np is None or type(value) is not np.ndarray or value.flags.writeable or value.dtype.hasobject:
        return False
    return not isinstance(value.base, np.ndarray) or _is_fixed(value.base)
