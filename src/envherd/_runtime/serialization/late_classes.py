"""Classes that a module gains after its import, as when an env makes one for its grid and stores it there.

`pickle` names such a class, but a process that has not built the env lacks it. So a worker sends a copy along.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

# In a worker: how many names each module had when its import ended. Later names come after those, in a dict.
_sizes: dict[str, int] = {}
# How each class is pickled that has been looked at; None if by its name alone.
_reduced: weakref.WeakKeyDictionary[type, tuple[Any, ...] | None] = weakref.WeakKeyDictionary()
# One copy stands for the class of that name in every worker.
_copies: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def note_size(module: ModuleType) -> Iterator[None]:
    """An import listener."""
    yield
    _sizes[module.__name__] = len(vars(module))


def reduce(cls: type, module: ModuleType, by_value: Callable[[type], bytes]) -> tuple[Any, ...] | None:
    """As `reducer_override` for a late class, or a copy of one. None for any other."""
    size = _sizes.get(module.__name__)
    if (size is None or len(vars(module)) == size) and not _copies:
        return None
    if type(cls).__hash__ is None:
        return None
    if cls not in _reduced and size is not None:
        _reduced[cls] = None  # also for the class's mentions of itself, below
        later = itertools.islice(list(vars(module)), size, None)
        if vars(module).get(cls.__qualname__) is cls and cls.__qualname__ in later:
            with contextlib.suppress(Exception):  # then its name is all that there is to send
                _reduced[cls] = _own_or_copy, (module.__name__, cls.__qualname__, by_value(cls))
    return _reduced.get(cls)


def _own_or_copy(module: str, name: str, data: bytes) -> type:
    cls: type | None = vars(importlib.import_module(module)).get(name) or _copies.get((module, name))
    if cls is None:
        cls = _copies[module, name] = pickle.loads(data)
        _reduced[cls] = _own_or_copy, (module, name, data)
    return cls
