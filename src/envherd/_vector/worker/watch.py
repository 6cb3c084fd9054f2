"""Notices when state changes that envs in one process share."""

from __future__ import annotations

import functools
import gc
import io
import itertools
import random
import warnings
import zlib
from collections import deque
from collections.abc import Iterable
from time import perf_counter
from types import CellType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

from envherd._runtime.serialization.pickling import ATOMS
from envherd._runtime.worker.output import SharedStateWarning
from envherd._runtime.worker.randomness.seeding import seed_sequence
from envherd._vector.worker.layers import attribute
from envherd._vector.worker.packages import KNOWN, package_of
from envherd._vector.worker.shared_state import (
    SharedState,
    class_members,
    is_global_generator,
    is_open,
    is_users_class,
    parts,
)

# One look at one name goes through so many objects, and so many of an array's values, at most.
_MAX_OBJECTS = 2000
_MAX_VALUES = 1 << 18
_MAX_SECONDS_BETWEEN_LOOKS = 30.0
# So many of a cache's results are watched.
_MAX_RESULTS = 32
_CACHE = type(functools.cache(len))


def _array_print(array: Any) -> object:
    stride = -(-array.size // _MAX_VALUES) or 1
    return array.shape, zlib.crc32((array if stride == 1 else array.flat[::stride]).tobytes())


def _space_print(space: Space[Any]) -> object:
    """To seed a shared space does no harm, but to sample from it does."""
    bits = getattr(attribute(space, "_np_random"), "bit_generator", None)
    seed = seed_sequence(bits)
    if bits is None or seed is None or type(bits)(seed).state == bits.state:
        return None
    return repr(bits.state)


def _own_print(value: Any) -> object:
    """Changes when `value` does, leaving aside the objects that it holds."""
    kind = type(value)
    if kind in ATOMS or issubclass(kind, np.generic):
        return value if value == value else "nan"
    if issubclass(kind, np.ndarray):
        return _array_print(value)
    if issubclass(kind, dict | list | set) or kind is deque:
        return len(value)
    if is_global_generator(value):
        return None
    if issubclass(kind, random.Random):
        return None if kind is random.SystemRandom else value.getstate()
    if kind is np.random.Generator:
        return repr(value.bit_generator.state)
    if kind is np.random.RandomState:
        return repr(value.get_state(legacy=False))
    if issubclass(kind, Space):
        return _space_print(value)
    if kind is bytearray:
        return zlib.crc32(value)
    if kind is itertools.count:
        return repr(value)
    if kind is GeneratorType:
        return value.gi_frame and value.gi_frame.f_lasti
    if issubclass(kind, io.IOBase):
        return value.tell() if value.readable() and value.seekable() else None
    if kind.__module__ == "builtins" and hasattr(kind, "__length_hint__"):
        return value.__length_hint__()
    if package_of(kind) == "torch":
        return getattr(value, "_version", None)  # a tensor counts its changes
    return None


def _held(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        return () if package_of(value) in KNOWN else vars(value).values()
    if kind is GeneratorType:
        return value.gi_frame.f_locals.values() if value.gi_frame else ()
    if kind in ATOMS or hasattr(kind, "cache_info"):  # that a cache fills changes no result
        return ()
    is_iterator = kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")
    return parts(value) if kind is CellType or is_iterator or is_open(kind) or is_users_class(kind) else ()


def _results(cache: Any) -> list[Any]:
    """What a function under `functools.lru_cache` hands out. Only the garbage collector shows it."""
    held = [each for each in gc.get_referents(cache) if each is not vars(cache)]
    table = next((each for each in reversed(held) if type(each) is dict), {})
    if cache.cache_info().maxsize is None:
        return list(itertools.islice(table.values(), _MAX_RESULTS))
    others = {id(table), *map(id, table)}
    return [each for each in held if id(each) not in others][:_MAX_RESULTS]


def fingerprint(value: Any) -> list[object]:
    """Equal for as long as `value`, and what it holds, stay the same."""
    queue = [value]
    seen: set[int] = set()
    prints: list[object] = []
    for each in queue:
        kind = type(each)
        if issubclass(kind, type | ModuleType) or (kind not in ATOMS and id(each) in seen):
            continue
        seen.add(id(each))
        try:
            if kind is not FunctionType:
                prints.append(_own_print(each))
            queue.extend(itertools.islice(_held(each), max(0, _MAX_OBJECTS - len(queue))))
        except Exception:  # a proxy that will not be looked at, or a container that a thread is changing
            prints.append(None)
    return prints


class Baseline:
    """Shared state as it was at one moment."""

    def __init__(self, state: SharedState, handed_in: Iterable[SharedState] = ()) -> None:
        """Of what `handed_in` reaches, only the objects that `state` holds count."""
        self._names = state.names
        self._classes = state.classes
        objects = dict(state.changeable)
        for other in handed_in:
            objects.update({key: named for key, named in other.changeable.items() if key in state.own})
        # What has a name is looked at through that, with all that it holds.
        self._objects = [named for named in objects.values() if named.name not in self._names]
        self._prints = self._look()
        self._caches = [value for _, value in objects.values() if type(value) is _CACHE]
        # By id: each cached result, with its print from the first look that found it.
        self._cached: dict[int, tuple[Any, list[object]]] = {}
        self._changed_results()

    def _changed_results(self) -> list[str]:
        """A cache may gain results and lose them. But all its callers get the same object, so none may change."""
        earlier = self._cached
        self._cached = {}
        names = []
        for cache in self._caches:
            for result in _results(cache):
                now = fingerprint(result)
                self._cached[id(result)] = earlier.get(id(result), (result, now))
                if self._cached[id(result)][1] != now:
                    names.append(f"a result of {getattr(cache, '__qualname__', 'a cache')}")
        return names

    def _look(self) -> dict[str, list[object]]:
        values = {name: namespace.get(key) for name, (namespace, key) in self._names.items()}
        for cls in self._classes:
            members = class_members(cls)
            values.update({f"{cls.__qualname__}.{key}": each for key, each in members if not callable(each)})
        prints = {name: fingerprint(value) for name, value in values.items()}
        for name, value in self._objects:
            if name not in values:
                prints.setdefault(name, []).extend(fingerprint(value))
        return prints

    def changed(self) -> list[str]:
        """The names whose values are no longer the same."""
        now = self._look()
        names = [name for name in {**self._prints, **now} if now.get(name) != self._prints.get(name)]
        return names + self._changed_results()


class Watch:
    """Compares shared state after 1, 2, 4, 8 and so on steps, and then every half minute.

    Attributes:
        changed: the names that have been seen to change.
        doubts: where there may be shared state that it cannot see.
    """

    def __init__(self, baseline: Baseline | None, doubts: list[str], warns: bool) -> None:
        """Unless it `warns`, it looks only when asked to."""
        self._baseline = baseline
        self.doubts = doubts
        self.is_on = warns and baseline is not None
        self.changed: list[str] = []
        self._ticks = 0
        self._next_tick = 1
        self._next_time = 0.0

    def tick(self, envs: object = None) -> None:
        """Call after each step, reset or rollout."""
        self._ticks += 1
        if self.is_on and (self._ticks >= self._next_tick or perf_counter() > self._next_time):
            self._next_tick = 2 * self._ticks
            self.look()
            self._next_time = perf_counter() + _MAX_SECONDS_BETWEEN_LOOKS

    def look(self) -> None:
        if self._baseline is not None:
            self.note(self._baseline.changed())

    def note(self, names: list[str]) -> None:
        """Say once for each name that it has changed."""
        for name in names:
            if name not in self.changed:
                self.changed.append(name)
                if self.is_on:
                    warnings.warn(
                        f"envherd: {name} has changed, and all the envs of one process share it, so results may depend "
                        "on num_workers. Keep it on the env, or give each env a process: num_workers=len(env_fns). "
                        "If it is only a cache, nothing is wrong.",
                        SharedStateWarning,
                        stacklevel=1,
                    )
