"""Remembers the installed modules that held nothing of the program's, so that the next look can pass over them."""

from __future__ import annotations

import itertools
from types import ModuleType
from typing import Any, NamedTuple


class _Seen(NamedTuple):
    """`values` are held so that no other object can come by one of their `ids`."""

    holders: list[Any]
    values: list[Any]
    ids: list[int]


_seen: dict[str, _Seen] = {}


def _contents(holders: list[Any]) -> list[Any]:
    return [*holders, *itertools.chain.from_iterable(vars(holder).values() for holder in holders)]


def note(name: str, holders: list[Any]) -> None:
    """`holders` are a module and its classes."""
    values = _contents(holders)
    _seen[name] = _Seen(holders, values, list(map(id, values)))


def is_still_so(name: str, module: ModuleType, written: set[int]) -> bool:
    """Whether it and its classes hold the same objects as before, and the program writes to none of them."""
    seen = _seen.get(name)
    if seen is None or seen.holders[0] is not module:
        return False
    if list(map(id, _contents(seen.holders))) == seen.ids and written.isdisjoint(seen.ids):
        return True
    _seen.pop(name, None)
    return False
