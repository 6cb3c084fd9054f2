"""Reads attributes and items of live objects without running any of their code."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterable
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from envherd._program.evidence.stores import Display, Instance, Method
from envherd._program.walk import COLLECTIONS, MISSING, in_class, is_a, namespace

_MAX_ELEMENTS = 32


def attribute(holder: Any, name: str) -> Any:
    """MISSING if there is none. A property is given as its getter, to be called."""
    if is_a(holder, type):
        found = in_class(holder, name)
        return _bind(found, None, holder) if found is not MISSING else _bind(in_class(type(holder), name), holder, None)
    cls = holder.cls if type(holder) is Instance else type(holder)
    if name == "__class__":
        return cls
    if type(holder) is not Instance:
        if name == "__dict__":
            return holder  # a place is the same, whether it is named as an attribute or as a key
        if name in (own := namespace(holder)):
            return own[name]
        if is_a(holder, ModuleType):
            return MISSING
    found = in_class(cls, name)
    if type(found) is MemberDescriptorType and type(holder) is not Instance:
        with contextlib.suppress(AttributeError):
            return found.__get__(holder)
    if found is MISSING and is_a(holder, dict):  # a config with dots
        return dict.get(holder, name, MISSING)
    return _bind(found, holder, cls)


def _bind(found: Any, instance: Any, cls: type | None) -> Any:
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is classmethod:
        return Method(found.__func__, cls)
    if instance is not None and type(found) in (FunctionType, property):
        return Method(found, instance)
    return found


def as_method(value: Any) -> Any:
    return Method(value.__func__, value.__self__) if type(value) is MethodType else value


def item(holder: Any, key: Any) -> Iterable[Any]:
    """What `holder[key]` may be. The key is MISSING if it is not known."""
    if key is MISSING or not is_a(holder, dict | ModuleType):
        return elements(holder)
    return [dict.get(holder, key, MISSING) if is_a(holder, dict) else namespace(holder).get(key, MISSING)]


def elements(holder: Any) -> Iterable[Any]:
    if type(holder) is Display:
        return holder.elements
    if holder is sys.modules:  # its first entries are Python's own, and no sample of what a program looks up there
        return ()
    if is_a(holder, dict):
        return list(itertools.islice(dict.values(holder), _MAX_ELEMENTS))
    return list(itertools.islice(holder, _MAX_ELEMENTS)) if type(holder) in COLLECTIONS else ()
