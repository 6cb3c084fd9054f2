"""Keeps the results of a function under `functools.cache` as it computed them. A model is often loaded that way.

An episode may change a result straight after the call that computed it, before it can be saved. So the function is
called once more between episodes, and that result is saved.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from envherd._program import walk

# A cache can only be emptied whole. With more results than this, to fill it again for each new one would take too long.
_MAX_COMPUTED_AGAIN = 8


class _State(Protocol):
    """A `SavedState`."""

    has_handle: bool

    @property
    def can_change(self) -> bool: ...
    def seed(self, *entropy: int) -> None: ...
    def is_same(self) -> bool: ...
    def put_back(self) -> bool: ...


Save = Callable[[Any], _State]


def _call(cache: Any, key: Any) -> None:
    """A key is a lone argument, or the arguments, a bare `object`, and then each keyword and its value."""
    parts = key if type(key) is tuple else (key,)
    mark = next((place for place, part in enumerate(parts) if type(part) is object), len(parts))
    cache(*parts[:mark], **dict(zip(parts[mark + 1 :: 2], parts[mark + 2 :: 2], strict=True)))


class CachedResults:
    """Those of one cache. The wrappers and the policy may both use it, so get this from `of`."""

    _all: weakref.WeakValueDictionary[int, CachedResults] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, _State]] = {}
        self._late: set[int] = set()  # the ids of those that were saved only after an episode had had them

    @classmethod
    def of(cls, cache: Any, save: Save) -> CachedResults:
        """Call it between episodes, and hold the cache for as long as the result."""
        results = cls._all.setdefault(id(cache), cls())
        results._save_new(cache, save)
        return results

    def _save_new(self, cache: Any, save: Save) -> set[int]:
        known = self._saved
        held = {id(result): result for _, result in walk.cached(cache) if not walk.is_atom(result)}
        self._saved = {key: known.get(key) or (result, save(result)) for key, result in held.items()}
        self._late &= held.keys()
        return held.keys() - known.keys()

    def seed(self, *entropy: int) -> None:
        for _, state in self._saved.values():
            state.seed(*entropy)

    def is_same(self, cache: Any, save: Save) -> bool:
        self._late |= self._save_new(cache, save)
        return all(state.is_same() for _, state in self._saved.values())

    def put_back(self, cache: Any, save: Save) -> None:
        """Warns of a change that it cannot undo."""
        self._late |= self._save_new(cache, save)
        if any(self._saved[key][1].can_change for key in self._late) and self._can_compute_again(cache):
            keys = [key for key, _ in walk.cached(cache)]
            cache.cache_clear()
            self._saved.clear()
            self._late.clear()
            for key in keys:
                _call(cache, key)
            self._save_new(cache, save)
        for key, (_, state) in self._saved.items():
            is_undone = state.is_same() if key in self._late else state.put_back()
            if not is_undone:
                warnings.warn(
                    f"envherd: an episode may have changed a result of the cached function {cache.__qualname__}, and "
                    "that cannot be undone, so returns may depend on what each worker played before. Keep what "
                    "changes in an object that is made anew for each episode.",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _can_compute_again(self, cache: Any) -> bool:
        """A second connection or lock would not be the same as the first."""
        is_small = cache.cache_info().currsize <= _MAX_COMPUTED_AGAIN
        has_handle = any(state.has_handle for _, state in self._saved.values())
        return is_small and not has_handle and not cache.cache_parameters()["typed"]
