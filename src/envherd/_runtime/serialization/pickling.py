"""Pickling between caller and worker. Code that the other side could not import goes by value."""

from __future__ import annotations

import copyreg
import dataclasses
import io
import marshal
import pickle
import sys
import threading
import uuid
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from envherd._runtime.serialization import kept_globals, standalone
from envherd._runtime.serialization.importable import is_importable
from envherd._runtime.serialization.unpicklable import find_unpicklable

loads = pickle.loads

# Values of these types cannot change, and need no code to be shipped.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

_SMALL_ARRAY = 1 << 14
_MAX_PLAIN_PARTS = 32  # with more, to look at each costs more than the slower pickler does
_by_value_lock = threading.RLock()  # cloudpickle's list of modules to pickle by value is global
_verdicts: weakref.WeakKeyDictionary[ModuleType, tuple[list[str], bool]] = weakref.WeakKeyDictionary()

# A class that went by value comes home as a token. Were it to come home by value, cloudpickle would
# overwrite the original's methods with copies that no longer see the original globals.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_originals: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_received: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_in_worker = False


def become_worker() -> None:
    """From now on, remember the classes that arrive by value, to send them back as tokens."""
    global _in_worker
    _in_worker = True


def _original(token: str) -> type:
    return _originals[token]


def _unwrap(value: object, classes: list[tuple[type, str]], namespaces: list[kept_globals.Namespace]) -> object:
    if _in_worker:
        kept_globals.arrived(namespaces)
        _received.update((cls, token) for cls, token in classes if token not in _originals)
    return value


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> object:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _scalar(dtype: str, value: object) -> object:
    return np.dtype(dtype).type(value)


def _goes_by_value(module: ModuleType) -> bool:
    path, verdict = _verdicts.get(module, (None, False))
    if path != sys.path:
        verdict = not is_importable(module)
        _verdicts[module] = list(sys.path), verdict
    return verdict


class _Later:
    """Pickles as whatever `make` returns when the pickler gets this far."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    # A plain dict: the C pickler is several times slower with cloudpickle's ChainMap.
    dispatch_table = {
        kind: reducer
        for kind, reducer in cloudpickle.Pickler.dispatch_table.items()
        if kind not in copyreg.dispatch_table
    }

    def __init__(self, file: io.BytesIO, track: type | None) -> None:
        super().__init__(file, protocol=5)
        self.code: list[Any] = []
        self.tracked: list[object] = []
        self.classes: list[tuple[type, str]] = []
        self.namespaces: list[kept_globals.Namespace] = []
        self._track = track

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray:  # NumPy's own pickles cost ten times as much for small values
            if obj.nbytes < _SMALL_ARRAY and obj.dtype.kind in "biufc" and obj.dtype.isbuiltin == 1:
                return _array, (obj.tobytes(), obj.dtype.str, obj.shape)
            return NotImplemented
        if kind in (np.float64, np.float32, np.int64, np.int32, np.bool_):
            return _scalar, (obj.dtype.str, obj.item())
        if kind is CodeType:  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if kind is _Later:
            return obj.make()
        if kind is FunctionType or issubclass(kind, (type, ModuleType)):
            return self._reduce_code(obj)
        if self._track is not None and issubclass(kind, self._track):
            self.tracked.append(obj)
        if kind in copyreg.dispatch_table:
            return copyreg.dispatch_table[kind](obj)
        return NotImplemented

    def _reduce_code(self, obj: Any) -> Any:
        is_module, is_class = issubclass(type(obj), ModuleType), issubclass(type(obj), type)
        name = obj.__name__ if is_module else getattr(obj, "__module__", None)
        if name in (__name__, standalone.__name__):
            return NotImplemented
        if is_class and obj in _received:
            return _original, (_received[obj],)
        self.code.append(obj)
        own = "" if is_module else obj.__qualname__
        if isinstance(name, str) and name in standalone.MODULES and standalone.member(name, own) is obj:
            return standalone.member, (name, own)
        module = sys.modules.get(name) if isinstance(name, str) else None
        with _by_value_lock:
            register = (
                isinstance(module, ModuleType)
                and module.__name__ == name
                and _goes_by_value(module)
                and name not in cloudpickle.list_registry_pickle_by_value()
            )
            if register:
                cloudpickle.register_pickle_by_value(module)
            try:
                if not is_module:
                    reduced = super().reducer_override(obj)
                elif module is obj:
                    reduced = self.dispatch_table[ModuleType](obj)
                else:  # loaded from a path, and its name may be another module's
                    state = {key: value for key, value in vars(obj).items() if key != "__builtins__"}
                    reduced = ModuleType, (name,), state
            finally:
                if register:
                    cloudpickle.unregister_pickle_by_value(module)
        if is_class and reduced is not NotImplemented and len(reduced) > 2:
            token = _tokens.setdefault(obj, uuid.uuid4().hex)
            _originals[token] = obj
            self.classes.append((obj, token))
        elif type(obj) is FunctionType and reduced is not NotImplemented:
            self.namespaces.append(self.globals_ref[id(obj.__globals__)])
        return reduced


def _dump(value: object, track: type | None = None) -> tuple[bytes, _Pickler]:
    file = io.BytesIO()
    pickler = _Pickler(file, track)
    classes, namespaces, tracked = pickler.classes, pickler.namespaces, pickler.tracked
    if track is not None:
        value = value, _Later(lambda: (list, ([(id(item), item) for item in tracked],)))
    # The lists fill while `value` is pickled, and are pickled after it.
    pickler.dump(_Later(lambda: (_unwrap, (value, classes, namespaces))))
    return file.getvalue(), pickler


def _explained(value: object, what: str, track: type | None = None) -> tuple[bytes, _Pickler]:
    try:
        return _dump(value, track)
    except Exception as error:
        raise pickle.PicklingError(find_unpicklable(value, what, error, _dump)) from error


def _is_plain(value: Any, depth: int = 2) -> bool:
    """Whether a value is an atom, or a shallow nest of them."""
    kind = type(value)
    if kind is dict:
        value = (*value, *value.values())
    elif kind is not tuple and kind is not list:
        return kind in ATOMS
    if ATOMS.issuperset(map(type, value)):
        return True
    return depth > 1 and len(value) < _MAX_PLAIN_PARTS and all(_is_plain(part, depth - 1) for part in value)


def dumps(value: object, what: str = "the value") -> bytes:
    """Pickle `value`. If that fails, the PicklingError calls it `what` and names the part at fault."""
    return pickle.dumps(value, 5) if _is_plain(value) else _explained(value, what)[0]


@dataclasses.dataclass(frozen=True)
class PickledCode:
    """A pickle, with the functions, classes and modules that it mentions."""

    data: bytes
    code: list[Any]


def pack(value: object, what: str, track: type | None = None) -> PickledCode:
    """Like `dumps`, for the code that workers start with.

    With `track`, the pickle loads as `(value, [(the original's id, instance), ...])`, which lists each
    instance of that class inside `value`.
    """
    data, pickler = _explained(value, what, track)
    return PickledCode(data, pickler.code)
