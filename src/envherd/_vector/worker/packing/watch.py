"""Notices when state changes that envs in one process share."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from time import perf_counter
from types import FunctionType
from typing import Any

import numpy as np
from gymnasium import Space

from envherd._program import walk
from envherd._program.checksums import Checksum
from envherd._program.description import is_global_generator
from envherd._runtime.worker.output import SharedStateWarning
from envherd._runtime.worker.randomness.seeding import seed_sequence
from envherd._vector.worker.layers import attribute
from envherd._vector.worker.packing.shared_state import SharedState, class_members

# One look at one name goes through so many objects at most. Of a larger array it takes so many values.
_MAX_OBJECTS = 5000
_MAX_VALUES = 1 << 18
_MAX_SECONDS_BETWEEN_LOOKS = 30.0
# So many of a cache's results are watched.
_MAX_RESULTS = 32


def _is_unwatched(value: Any) -> bool:
    """A function's defaults and closure have names of their own. That a cache fills changes no result."""
    if walk.is_a(value, Space):  # to seed a shared space does no harm, but to sample from it does
        bits = getattr(attribute(value, "_np_random"), "bit_generator", None)
        seed = seed_sequence(bits)
        return bits is None or seed is None or type(bits)(seed).state == bits.state
    return type(value) is walk.CACHE or (type(value) is FunctionType and not vars(value)) or is_global_generator(value)


def _outline(value: Any) -> object:
    """What shows at a glance of an object that is too large to read."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.flat[:: value.size // _MAX_VALUES + 1]
    return len(value) if walk.is_a(value, (dict, *walk.SEQUENCES, *walk.SETS)) else None


class Baseline:
    """Shared state as it was at one moment.

    Attributes:
        unknown: the names whose values could not be read whole, and so may change unseen.
    """

    def __init__(self, state: SharedState, handed_in: Iterable[SharedState] = ()) -> None:
        """Of what `handed_in` reaches, only the objects that `state` holds count."""
        self._names = state.names
        self._classes = state.classes
        objects = dict(state.changeable)
        for other in handed_in:
            objects.update({key: named for key, named in other.changeable.items() if key in state.own})
        # What has a name is looked at through that, with all that it holds.
        self._objects: dict[str, list[Any]] = {}
        for name, value in objects.values():
            if name not in self._names:
                self._objects.setdefault(name, []).append(value)
        self.unknown: dict[str, None] = {}
        self._checksums = self._look()
        self._caches = [value for _, value in objects.values() if type(value) is walk.CACHE]
        # By id: each cached result, with its checksum from the first look that found it.
        self._cached: dict[int, tuple[Any, int]] = {}
        self._changed_results()

    def _checksum(self, name: str, value: Any) -> int:
        if name not in self.unknown and (checksum := Checksum(value, _is_unwatched, _MAX_OBJECTS)).is_whole:
            return checksum.number
        self.unknown[name] = None
        return Checksum(_outline(value), _is_unwatched).number

    def _changed_results(self) -> list[str]:
        """A cache may gain results and lose them. But all its callers get the same object, so none may change."""
        earlier = self._cached
        self._cached = {}
        names = []
        for cache in self._caches:
            for _, result in walk.cached(cache)[:_MAX_RESULTS]:
                now = Checksum(result, _is_unwatched, _MAX_OBJECTS).number
                self._cached[id(result)] = earlier.get(id(result), (result, now))
                if self._cached[id(result)][1] != now:
                    names.append(f"a result of {getattr(cache, '__qualname__', 'a cache')}")
        return names

    def _look(self) -> dict[str, int]:
        values = {name: namespace.get(key) for name, (namespace, key) in self._names.items()}
        for cls in self._classes:
            members = class_members(cls)
            values.update({f"{cls.__qualname__}.{key}": each for key, each in members if not callable(each)})
        return {name: self._checksum(name, value) for name, value in {**self._objects, **values}.items()}

    def changed(self) -> list[str]:
        """The names whose values are no longer the same."""
        now = self._look()
        names = [name for name in {**self._checksums, **now} if now.get(name) != self._checksums.get(name)]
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
        self.doubts = [*doubts, *(() if baseline is None else baseline.unknown)]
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
