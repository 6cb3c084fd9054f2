"""Keeps an import that the caller has already made from doing its work a second time.

Under fork such an import does nothing. A worker must run the module, which then registers its tasks or raises a
counter once more. So what the module writes is taken out for as long as it runs, and is put back as it was afterwards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from envherd._program import walk
from envherd._program.rules import ANY, Path
from envherd._program.walk import MISSING
from envherd._runtime.worker.inherit.applying.changes import Change
from envherd._runtime.worker.inherit.applying.slots import AttributeSlot, Contents, Element, Hidden, Item, Order


class Repeat:
    """One import under way, of a module that the caller has too."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._saved: list[tuple[AttributeSlot, Any]] = []

    def save(self, slot: AttributeSlot) -> None:
        self._saved.append((slot, slot.get()))

    def save_place(self, module: Any, path: Path) -> None:
        """Save a place that this import writes. It need not differ from the caller's yet."""
        holder = module
        for step in path[:-1]:
            holder = _slot(holder, step).get()
        if path[-1] is not ANY:
            self.save(_slot(holder, path[-1]))
        elif type(holder) in (list, set):
            self.save(Contents(holder))
        elif isinstance(holder, dict):
            self.save(_Keys(holder))
            for key in Order(holder).get():
                self.save(Item(holder, key))

    def withdraw(self, changes: list[Change]) -> None:
        """Give these places the values that they had before they were carried."""
        dicts = {id(each.slot.holder): each.slot.holder for each in changes if type(each.slot) is Item}
        for slot in (*map(Order, dicts.values()), *(each.slot for each in changes)):
            self.save(slot)
        for change in reversed(changes):
            change.slot.set(change.fresh)

    def restore(self, unsettled: Iterable[Change]) -> None:
        """Where the caller's value has not been carried, what the import has made is the best that there is."""
        kept: dict[int, set[Any]] = {}
        for change in unsettled:
            if type(change.slot) is not Order:
                kept.setdefault(id(change.slot.holder), set()).add(change.slot.key)
        self._saved.reverse()  # of two saves of one place, the earlier counts
        for slot, value in sorted(self._saved, key=lambda each: isinstance(each[0], Order)):
            keys = kept.get(id(slot.holder), set())
            if type(slot) is _Keys:
                slot.drop_all_but({*value, *keys})
            if slot.key in keys or (type(slot) is Contents and keys):
                continue
            with contextlib.suppress(IndexError):  # the import has shortened a list
                slot.set(value)


class _Keys(Order):
    """Which keys a dict has, and in what order."""

    def drop_all_but(self, keys: set[Any]) -> None:
        for key in self.get():
            if key not in keys and walk.is_plain(key):
                Item(self.holder, key).set(MISSING)


def _slot(holder: Any, step: Any) -> AttributeSlot:
    if holder is MISSING or type(holder) in (set, frozenset):
        return Hidden(None)
    if type(holder) in (list, tuple):
        return Element(holder, step)
    is_attribute = type(step) is str and walk.attribute(holder, step) is not MISSING
    return Item(holder, step) if isinstance(holder, dict) and not is_attribute else AttributeSlot(holder, step)
