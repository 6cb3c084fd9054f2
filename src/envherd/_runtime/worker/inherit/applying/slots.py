"""The places that a setting is written to. None of them runs its holder's own code, so a frozen holder takes it too."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from envherd._program import walk
from envherd._program.rules import ANY
from envherd._program.walk import MISSING

_NOT_IN_VARS = ("__defaults__", "__kwdefaults__", "__bases__")


@dataclasses.dataclass(eq=False)
class AttributeSlot:
    """An attribute. MISSING stands for its absence, in every kind of slot."""

    holder: Any
    key: Any = ANY

    def get(self) -> Any:
        if self.key in _NOT_IN_VARS:
            return getattr(self.holder, self.key)
        return walk.attribute(self.holder, self.key)

    def set(self, value: Any) -> None:
        base: Any = type if isinstance(self.holder, type) else object
        if value is not MISSING:
            base.__setattr__(self.holder, self.key, value)
        elif self.get() is not MISSING:
            base.__delattr__(self.holder, self.key)


def _dict_type(holder: Any) -> Any:
    return next(kind for kind in type(holder).__mro__ if kind.__module__ in ("builtins", "collections"))


class Item(AttributeSlot):
    """One key of a dict."""

    def get(self) -> Any:
        return dict.get(self.holder, self.key, MISSING)

    def set(self, value: Any) -> None:
        if value is not MISSING:
            _dict_type(self.holder).__setitem__(self.holder, self.key, value)
        elif dict.__contains__(self.holder, self.key):
            _dict_type(self.holder).__delitem__(self.holder, self.key)


class Element(AttributeSlot):
    """One position in a list."""

    def get(self) -> Any:
        return self.holder[self.key] if self.key < len(self.holder) else MISSING

    def set(self, value: Any) -> None:
        self.holder[self.key] = value


class Contents(AttributeSlot):
    """All that a list, set or dict holds. Other modules may hold the container too, so it is never replaced."""

    def get(self) -> Any:
        return self.holder.copy()

    def set(self, value: Any) -> None:
        value = value.copy()
        self.holder.clear()
        (self.holder.extend if isinstance(self.holder, list) else self.holder.update)(value)


class Order(AttributeSlot):
    """The order of a dict's keys."""

    def get(self) -> Any:
        return list(_dict_type(self.holder).keys(self.holder))

    def set(self, value: Any) -> None:
        wanted = [key for key in value if dict.__contains__(self.holder, key)]
        if wanted == self.get():
            return
        for key in wanted:
            item = Item(self.holder, key)
            held = item.get()
            item.set(MISSING)
            item.set(held)


@dataclasses.dataclass(eq=False)
class Hidden(AttributeSlot):
    """A place that can only be written, by a call."""

    write: Callable[[Any], object] | None = None

    def get(self) -> Any:
        return MISSING

    def set(self, value: Any) -> None:
        if self.write is not None and value is not MISSING:
            self.write(value)
