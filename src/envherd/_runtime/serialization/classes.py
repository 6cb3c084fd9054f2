"""Keeps a class that travels by value one class, however often it goes to and fro.

It comes home as a token: by value, cloudpickle would overwrite the original's methods with copies that no longer see
the original globals.

Each time that it reaches a worker, it becomes what the program has at that moment. Two things of the worker's stay,
and only while the program's bytes for them are the same as last time:

- In a class that the worker started with, such as its env's, each attribute, and the methods with their globals.
- In any other class, what a task has put in the place of a number, a text or None. A change anywhere in the class
  ends that, since the value may have been computed from what changed.

Stored states and records name `_original`, `_skeleton` and `_set_state`.
"""

from __future__ import annotations

import contextlib
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MemberDescriptorType
from typing import Any

from envherd._program import walk

# Gives equal results for values that have the same pickle. For a value without one, the result equals nothing else.
Digest = Callable[[object], object]

_ATOMS = (type(None), bool, int, float, str)
# Python's own attributes, which are neither the program's nor the worker's to change.
_BOOKKEEPING = frozenset({"_abc_impl", "__dict__", "__weakref__", "__module__", "__doc__"})
_METHODS = "the methods"


class _Sent:
    """What the program last sent of a class. It holds no other values, for they could keep the class alive.

    Attributes:
        atoms: the attributes that were numbers, texts or None.
        digests: for a class that the worker started with, the digest of each of `_parts`, from before any use.
    """

    def __init__(self, attributes: Mapping[str, Any], digests: dict[str, object] | None) -> None:
        self.names = set(attributes)
        self.atoms = {name: value for name, value in attributes.items() if type(value) in _ATOMS}
        self.digests = digests


class _Loading(threading.local):
    """Attributes:
    arrivals: for each class in the pickle that is being loaded, the attributes that it had, and those that came.
    """

    def __init__(self) -> None:
        self.arrivals: dict[type, tuple[dict[str, Any], dict[str, Any]]] = {}
        self.is_outdated = False


_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_received: weakref.WeakSet[type] = weakref.WeakSet()
_sent: weakref.WeakKeyDictionary[type, _Sent] = weakref.WeakKeyDictionary()
_loading = _Loading()
_is_starting = False


def token_of(cls: type) -> str:
    _by_token[_tokens.setdefault(cls, uuid.uuid4().hex)] = cls
    return _tokens[cls]


def known_token(cls: type) -> str | None:
    """The token of a class that has travelled by value."""
    return _tokens.get(cls) if type(cls).__hash__ is not None else None


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """The classes that arrive inside this block are those that the worker starts with."""
    global _is_starting
    _is_starting = True
    try:
        yield
    finally:
        _is_starting = False


@contextlib.contextmanager
def outdated() -> Iterator[None]:
    """For a pickle that was made as the workers started, and is loaded later. It changes no class that is here."""
    before = _loading.is_outdated
    _loading.is_outdated = True
    try:
        yield
    finally:
        _loading.is_outdated = before


def inherit(cls: type, digest: Digest | None) -> None:
    """In a snapshot: treat a class, whose token the caller has too, as if it had arrived.

    With `digest`, it is one that the workers start with.
    """
    attributes = _own_attributes(cls)
    _received.add(cls)
    _sent[cls] = _Sent(attributes, None if digest is None else _digests(attributes, digest))


def _own_attributes(cls: type) -> dict[str, Any]:
    """Those that cloudpickle would send: it leaves out what a base has too, and the descriptors of slots."""
    inherited = {name: value for base in reversed(cls.__bases__) for name, value in vars(base).items()}
    return {
        name: value
        for name, value in vars(cls).items()
        if name not in _BOOKKEEPING
        and not (name in inherited and inherited[name] is value)
        and type(value) is not MemberDescriptorType
    }


def _original(token: str) -> type:
    return _by_token[token]


def reduce_received(cls: type) -> tuple[Any, ...] | None:
    return (_original, (_tokens[cls],)) if cls in _received else None


def reduce(cls: type, reduced: tuple[Any, ...], homeward: bool) -> tuple[Any, ...]:
    """Wraps cloudpickle's way to send a class by value."""
    make, arguments, state, _, _, set_state = reduced
    return _skeleton, (token_of(cls), make, arguments, homeward), (set_state, state), None, None, _set_state


def _skeleton(token: str, make: Callable[..., type], arguments: tuple[Any, ...], homeward: bool) -> type:
    if (cls := _by_token.get(token)) is None:
        cls = _by_token[token] = make(*arguments)
        _tokens[cls] = token
        _sent[cls] = _Sent({}, {} if _is_starting else None)
        if not homeward:
            _received.add(cls)
    return cls


def _set_state(cls: type, given: tuple[Any, ...]) -> None:
    """Take all that came, for the rest of the pickle may use it. The values may not be whole yet: see `settle`."""
    set_state, (attributes, slots) = given
    if cls not in _sent:  # it is this process's own
        return
    if _loading.is_outdated and _sent[cls].names:
        return
    before = _loading.arrivals[cls][0] if cls in _loading.arrivals else dict(vars(cls))
    _loading.arrivals[cls] = before, {name: value for name, value in attributes.items() if name not in _BOOKKEEPING}
    set_state(cls, (attributes, slots))


def settle(digest: Digest) -> None:
    """Once a pickle is wholly loaded: remove what the program has removed, and put back what is the worker's."""
    while _loading.arrivals:
        cls, (before, came) = _loading.arrivals.popitem()
        last = _sent[cls]
        digests = None if last.digests is None else _digests(came, digest)
        _sent[cls] = _Sent(came, digests)
        for name in last.names - came.keys():
            _put(cls, name, {})
        if last.digests is None or digests is None:
            kept = _assigned_since(last, before, came, digest)
        else:
            same = [part for part in digests if part in last.digests and digests[part] == last.digests[part]]
            kept = [name for part in same for name in _parts(came)[part]]
        for name in kept:
            _put(cls, name, before)


def _put(cls: type, name: str, attributes: Mapping[str, Any]) -> None:
    """Past the metaclass, as an enum's refuses to have its members set."""
    if name in attributes:
        type.__setattr__(cls, name, attributes[name])
    elif name in vars(cls):
        type.__delattr__(cls, name)


def _assigned_since(last: _Sent, before: dict[str, Any], came: dict[str, Any], digest: Digest) -> list[str]:
    assigned = [name for name, value in last.atoms.items() if before.get(name, value) is not value]
    if not assigned:
        return []
    earlier = {name: before.get(name) for name in last.names} | last.atoms
    return assigned if _digests(earlier, digest) == _digests(came, digest) else []


def _parts(attributes: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names that stay or go together. The methods do, because they share their globals."""
    parts: dict[str, list[str]] = {}
    for name in sorted(attributes):
        parts.setdefault(_METHODS if walk.is_a(attributes[name], walk.FUNCTIONS) else name, []).append(name)
    return parts


def _digests(attributes: Mapping[str, Any], digest: Digest) -> dict[str, object]:
    return {part: digest([(name, attributes[name]) for name in names]) for part, names in _parts(attributes).items()}
