"""Pickling between caller and worker.

`_DataPickler` is tried first. It takes built-in values and small arrays, and is several times as fast as
`_CodePickler`. That takes all else, and sends by value the code that the other side could not import.
"""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import hashlib
import importlib
import io
import marshal
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np

from envherd._program.modules import is_importable
from envherd._program.walk import ATOMS as ATOMS
from envherd._program.walk import CACHE
from envherd._runtime.serialization import classes, instances, kept_globals, late_classes, sharing, standalone
from envherd._runtime.serialization.sharing import Call, Sharing, TooLarge
from envherd._runtime.serialization.unpicklable import ADVICE, find_unpicklable, without_frames

loads = pickle.loads

_OWN_MODULES = (
    __name__,
    late_classes.__name__,
    standalone.__name__,
    classes.__name__,
    instances.__name__,
    sharing.__name__,
)
_NUMPY_TYPES = (np.ndarray, np.float64, np.float32, np.int64, np.int32, np.bool_)
_SMALL_ARRAY = 1 << 14
_MAX_PLAIN_PARTS = 32  # with more, to look at each costs more than the slower pickler does
_by_value_lock = threading.RLock()  # cloudpickle's list of modules to pickle by value is global
_verdicts: weakref.WeakKeyDictionary[ModuleType, tuple[list[str], bool]] = weakref.WeakKeyDictionary()

# Objects of libraries that stand for the whole process. A worker has its own, which the caller's settings reach.
# The global generators are among them, for `from random import choice` gives a method of one.
_SINGLETONS = (("absl.flags", "FLAGS"), ("loguru", "logger"), ("random", "_inst"), ("numpy.random.mtrand", "_rand"))
_in_worker = False


def become_worker() -> None:
    global _in_worker
    _in_worker = True


def _unwrap(value: object, functions: list[FunctionType]) -> object:
    classes.settle(digest)
    if _in_worker:
        kept_globals.arrived([function.__globals__ for function in functions], digest)
        for function in functions:  # so that the standard `pickle` finds the very same function
            if function.__module__ == "__main__" and function.__qualname__.isidentifier():
                setattr(sys.modules["__main__"], function.__qualname__, function)
    return value


def _member(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> object:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _scalar(dtype: str, value: object) -> object:
    return np.dtype(dtype).type(value)


def _reduce_numpy(obj: Any) -> Any:
    """NumPy's own pickles cost ten times as much for small values."""
    if type(obj) is not np.ndarray:
        return _scalar, (obj.dtype.str, obj.item())
    if obj.nbytes < _SMALL_ARRAY and obj.dtype.kind in "biufc" and obj.dtype.isbuiltin == 1:
        return _array, (obj.tobytes(), obj.dtype.str, obj.shape)
    return NotImplemented


def goes_by_value(module: ModuleType) -> bool:
    """Whether workers cannot import a module, or the program has asked cloudpickle to send it."""
    with _by_value_lock:
        registered = cloudpickle.list_registry_pickle_by_value()
    if any(f"{module.__name__}.".startswith(f"{name}.") for name in registered):
        return True
    path, verdict = _verdicts.get(module, (None, False))
    if path != sys.path:
        verdict = not is_importable(module)
        _verdicts[module] = list(sys.path), verdict
    return verdict


def _home(function: Any) -> ModuleType | None:
    """The module that a function names as its own, if workers can import that."""
    module = sys.modules.get(function.__module__)
    return module if isinstance(module, ModuleType) and not goes_by_value(module) else None


def _real_globals(function: FunctionType) -> ModuleType | None:
    """The module whose live globals a function must keep: it is a decorator's wrapper, or a patch has displaced it."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if not isinstance(module, ModuleType) or vars(module) is not function.__globals__ or goes_by_value(module):
        return None
    return module if function.__module__ != module.__name__ or "<" not in function.__qualname__ else None


class _LimitedFile(io.BytesIO):
    def __init__(self, max_size: int) -> None:
        self._left = max_size

    def write(self, data: Any) -> int:
        self._left -= memoryview(data).nbytes
        if self._left < 0:
            raise TooLarge("it is too large")
        return super().write(data)


class Writable(Protocol):
    def write(self, data: Any, /) -> object: ...


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    # A plain dict: the C pickler is several times slower with cloudpickle's ChainMap.
    dispatch_table = {
        kind: reducer
        for kind, reducer in cloudpickle.Pickler.dispatch_table.items()
        if kind not in copyreg.dispatch_table
    }

    def __init__(
        self,
        sharing: Sharing | None = None,
        track: type | None = None,
        by_value: object = None,
        file: Writable | None = None,
        references: Mapping[int, tuple[Any, ...]] | None = None,
    ) -> None:
        """With a `file`, the pickle goes there, and `run` returns nothing of it."""
        self._file = _LimitedFile(sharing.max_size) if sharing and sharing.max_size else io.BytesIO()
        super().__init__(file or self._file, protocol=5)
        self.code: list[Any] = []
        self.tracked: list[tuple[int, object]] = []
        self._functions: list[FunctionType] = []
        self._sharing = sharing
        self._track = track
        self._by_value = by_value
        self._references = references

    def run(self, value: object) -> bytes:
        # The lists fill while `value` is pickled, and are pickled after it.
        whole = value if self._track is None else (value, self.tracked)
        self.dump(Call(_unwrap, whole, self._functions))
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if self._references and id(obj) in self._references:
            return self._references[id(obj)]
        kind = type(obj)
        if self._sharing is not None and (reduced := self._sharing.reduce(obj)) is not NotImplemented:
            self.code.append(kind)
            return reduced
        if kind in _NUMPY_TYPES:
            return _reduce_numpy(obj)
        if kind is CodeType:  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if kind is CACHE and getattr(_home(obj), "__name__", "__main__") == "__main__":
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if kind is FunctionType or issubclass(kind, (type, ModuleType)):
            return self._reduce_code(obj)
        if self._track is not None and issubclass(kind, self._track):
            self.tracked.append((id(obj), obj))
        if kind in copyreg.dispatch_table:
            return copyreg.dispatch_table[kind](obj)
        for module, name in _SINGLETONS:
            if module in sys.modules and getattr(sys.modules[module], name, None) is obj:
                return _member, (module, name)
        if kind is object and (home := instances.home_of_sentinel(obj)):
            holder, name = home
            self.code.append(holder)
            return instances.sentinel, (holder.__name__, name)
        return instances.reduce_config(obj)

    def _reduce_code(self, obj: Any) -> Any:
        is_module, is_class = issubclass(type(obj), ModuleType), issubclass(type(obj), type)
        name = obj.__name__ if is_module else getattr(obj, "__module__", None)
        if name in _OWN_MODULES:
            return NotImplemented
        # What is packed goes to workers of this process's own, which know no token yet.
        if is_class and self._sharing is None and (token := classes.reduce_received(obj)):
            return token
        self.code.append(obj)
        own = "" if is_module else obj.__qualname__
        if isinstance(name, str) and name in standalone.MODULES and standalone.member(name, own) is obj:
            return standalone.member, (name, own)
        module = sys.modules.get(name) if isinstance(name, str) else None
        is_copied = is_class and obj is self._by_value
        if (
            is_class
            and not is_copied
            and type(module) is ModuleType
            and (late := late_classes.reduce(obj, module, _copy))
        ):
            return late
        with _by_value_lock:
            register = (
                isinstance(module, ModuleType)
                and module.__name__ == name
                and (is_copied or goes_by_value(module))
                and name not in cloudpickle.list_registry_pickle_by_value()
            )
            if register:
                cloudpickle.register_pickle_by_value(module)
            try:
                reduced: Any
                if obj is self._by_value and not is_class:
                    reduced = self._dynamic_function_reduce(obj)
                elif not is_module:
                    reduced = super().reducer_override(obj)
                elif module is obj:
                    reduced = self.dispatch_table[ModuleType](obj)
                else:  # loaded from a path, and its name may be another module's
                    state = {key: value for key, value in vars(obj).items() if key != "__builtins__"}
                    reduced = ModuleType, (name,), state
            finally:
                if register:
                    cloudpickle.unregister_pickle_by_value(module)
        if reduced is NotImplemented or is_module or len(reduced) < 3:
            return reduced
        if is_class:
            return classes.reduce(obj, reduced, homeward=_in_worker and self._sharing is None)
        if (home := _real_globals(obj)) is None:
            self._functions.append(obj)
            return reduced
        make, (code, _, *rest), (attributes, slots), *others = reduced
        return make, (code, Call(vars, home), *rest), (attributes, {**slots, "__globals__": {}}), *others


def _copy(cls: type) -> bytes:
    return _CodePickler(by_value=cls).run(cls)


class _LendingPickler(_CodePickler):
    """Refers to each part that cannot be pickled, for a process that has those very objects."""

    def __init__(self, rules: Sharing) -> None:
        super().__init__(rules)
        self.lent: list[object] = []

    def reducer_override(self, obj: Any) -> Any:
        try:
            reduced = super().reducer_override(obj)
            if reduced is NotImplemented and not isinstance(obj, type | FunctionType):
                reducer = self.dispatch_table.get(type(obj))
                return reducer(obj) if reducer else obj.__reduce_ex__(5)
        except Exception:
            self.lent.append(obj)
            return sharing.reduce_lent(obj)
        return reduced


class _DigestingPickler(_CodePickler):
    """Writes the same bytes for two copies of a value, where a pickle would show what each happens to share."""

    def persistent_id(self, obj: Any) -> object:
        kind = type(obj)
        if kind is str:
            return obj.encode(errors="surrogatepass")
        if kind is CodeType:  # `marshal` looks at reference counts
            return obj.co_code, obj.co_consts, obj.co_names, obj.co_varnames, obj.co_freevars, obj.co_argcount
        if issubclass(kind, type) and (token := classes.known_token(obj)):  # it is compared by itself
            return [token]
        return None


def digest(value: object) -> object:
    """Equal for two values whose pickles are. For one that has no pickle, it equals nothing else."""
    found = hashlib.sha1(usedforsecurity=False)
    try:
        _DigestingPickler(file=SimpleNamespace(write=found.update)).dump(value)
    except Exception:
        return object()
    return found.digest()


def loads_outdated(data: bytes) -> Any:
    """Load what was pickled as the workers started. Classes may have arrived since, and stay as they are."""
    with classes.outdated():
        return pickle.loads(data)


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
    return dumps_if_data(value) or _run(_CodePickler(), value, what)


def dumps_referring(value: object, what: str, references: Mapping[int, tuple[Any, ...]]) -> bytes:
    """As `dumps`. `references` has, by the `id` of some objects, the function and the arguments that stand for each."""
    if _is_plain(value):
        return pickle.dumps(value, 5)
    return _run(_CodePickler(references=references), value, what)


def dump(value: object, file: Writable, what: str) -> None:
    """As `dumps`, to a file."""
    _run(_CodePickler(file=file), value, what)


def _run(pickler: _CodePickler, value: object, what: str) -> bytes:
    try:
        return pickler.run(value)
    except Exception as error:
        raise pickle.PicklingError(
            find_unpicklable(value, what, error, lambda part: _CodePickler().run(part))
        ) from error


class _DataPickler(pickle.Pickler):
    """Takes only built-in values and NumPy's small ones, and so has no code to examine."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is _array or obj is _scalar:
            return NotImplemented
        reduced = _reduce_numpy(obj) if type(obj) in _NUMPY_TYPES else NotImplemented
        if reduced is NotImplemented:
            raise pickle.PicklingError
        return reduced


def dumps_if_data(value: object) -> bytes | None:
    """None unless `value` is only data. Neither this nor the loading of its result runs any code of the user's."""
    if type(value) in ATOMS:  # 0.3 microseconds, against 1 with a pickler of our own
        return pickle.dumps(value, 5)
    file = io.BytesIO()
    try:
        _DataPickler(file, 5).dump(value)
    except Exception:  # `_CodePickler` can do more, and says what is wrong if it cannot
        return None
    return file.getvalue()


@dataclasses.dataclass(eq=False)
class PickledCode:
    """Something that the caller sends to workers, with all that it captures. Keep it for as long as they may load it.

    Attributes:
        loaded: what a worker gets from it.
        code: the functions, classes and modules that it mentions.
        problem: why it has no `data`, and so can only be inherited.
        always_copied: each load gives a copy of its own, also where the object itself could be inherited.
    """

    loaded: object
    what: str
    sharing: Sharing
    data: bytes = b""
    code: list[Any] = dataclasses.field(default_factory=list)
    problem: Exception | None = None
    always_copied: bool = False

    def check(self, advice: str = ADVICE) -> PickledCode:
        """Raise if it could not be pickled. Otherwise store its large arrays."""
        if self.problem is not None:
            value = self.loaded.value if isinstance(self.loaded, _Tracked) else self.loaded
            problem = self.problem
            try:
                _CodePickler(self.sharing).run(value)
            except Exception as error:  # the same again, with its traceback
                problem = error
            text = find_unpicklable(
                value, self.what, problem, lambda part: _CodePickler(self.sharing).run(part), advice
            )
            raise pickle.PicklingError(text) from problem
        for stored in self.sharing.stored:
            stored.fill()
        return self

    def inherit(self) -> None:
        """From now on it loads as the object itself, in the workers of a snapshot or in this process."""
        if self.always_copied and self._lend_unpicklable_parts():
            return
        self.data = sharing.inherited_reference(id(self.loaded))
        self.sharing = Sharing(local=True)

    def _lend_unpicklable_parts(self) -> bool:
        """Have the copies share what cannot be copied, such as a lock. False if even so there can be no copy."""
        if self.problem is not None:
            rules = Sharing(local=True)
            pickler = _LendingPickler(rules)
            try:
                self.data = pickler.run(self.loaded)
            except Exception:
                return False
            self.sharing = rules
            self.problem = None
            for part in pickler.lent:
                sharing.lend(part, self)
        self.check()
        return True

    def for_worker(self) -> bytes:
        """A pickle for one worker to load once."""
        return sharing.with_connected(self.sharing.connected, self.data) if self.sharing.connected else self.data


class _Tracked(NamedTuple):
    value: object
    instances: list[tuple[int, object]]


def pack(value: object, what: str, rules: Sharing, track: type | None = None, by_value: object = None) -> PickledCode:
    """Pickle what the caller sends, so that what is shared stays shared. Call `check` on the result.

    With `track`, it loads as `(value, [(the original's id, instance), ...])`, which lists each instance of that
    class inside `value`. The function `by_value` is sent whole, although a worker could import one of its name.
    """
    pickler = _CodePickler(rules, track, by_value)
    packed = PickledCode(value if track is None else _Tracked(value, pickler.tracked), what, rules, code=pickler.code)
    try:
        packed.data = pickle.dumps(value, 5) if track is None and _is_plain(value) else pickler.run(value)
    except MemoryError:
        raise
    except Exception as error:
        packed.problem = without_frames(error)
    return packed
