"""In a worker: saves and puts back the attributes that outlive an episode."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import pickle
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from typing import Any

from envherd._env.proxy import Proxy
from envherd._runtime.serialization import pickling
from envherd._vector.replay.episodes import Appended, Lists
from envherd._vector.worker.layers import labelled_layers
from envherd._vector.worker.wrappers import support_of

_ABSENT = object()
# While kept values are put back, the objects that get them, by label.
_holders: ContextVar[Mapping[str, Any] | None] = ContextVar("holders", default=None)


@dataclasses.dataclass(frozen=True)
class _Reference:
    """Stands for an env, a wrapper or a policy wherever kept values are only stored."""

    label: str

    def __reduce__(self) -> tuple[Any, ...]:
        return holder_labelled, (self.label,)


@dataclasses.dataclass(frozen=True)
class Packed:
    """A kept value that `pickle` alone cannot store, such as a closure. Stored states name this class."""

    data: bytes


def storable(value: Any) -> Any:
    try:
        pickle.dumps(value)
    except Exception:
        return Packed(pickling.dumps(value, "the state"))
    return value


def holder_labelled(label: str) -> Any:
    """What a kept value's reference to a holder is loaded as. Stored states name this function."""
    return (_holders.get() or {}).get(label, _Reference(label))


def read(holder: Any, path: str) -> Any:
    """The value at a dotted path, or `_ABSENT`. What a wrapper's `__getattr__` forwards is not its own."""
    if isinstance(holder, Proxy):
        return holder._read(path, _ABSENT)
    first, *rest = path.split(".")
    try:
        value = object.__getattribute__(holder, first)
        for name in rest:
            value = getattr(value, name)
    except AttributeError:
        return _ABSENT
    return value


def has(holder: Any, path: str) -> bool:
    return read(holder, path) is not _ABSENT


def parent(holder: Any, path: str) -> Any:
    """What has the last name of a path, or None. A torch module gives its parts only through `__getattr__`."""
    return functools.reduce(lambda found, name: getattr(found, name, None), path.split(".")[:-1], holder)


def write(holder: Any, path: str, value: Any) -> None:
    if isinstance(holder, Proxy):
        holder._write(path, value)
        return
    first, *_ = path.split(".")
    if (owner := parent(holder, path)) is None:
        raise ValueError(
            f"keep names {path!r}, but a new {type(holder).__name__} has nowhere to put it back yet. "
            f"Name {first!r} instead."
        )
    setattr(owner, path.rpartition(".")[2], value)


def is_read_only(holder: Any, path: str) -> bool:
    if isinstance(holder, Proxy):
        return holder._is_read_only(path)
    found = inspect.getattr_static(type(parent(holder, path)), path.rpartition(".")[2], None)
    return isinstance(found, property) and found.fset is None


def pickled(values: Mapping[str, Any], holders: Mapping[str, Any]) -> bytes:
    """The kept values as `Snapshot` has them. Where one refers to a holder, only that one's label is stored."""
    if not values:
        return b""
    whole = set(map(id, values.values()))  # a layer that is itself kept is copied, with those inside it
    outer = itertools.takewhile(lambda label: id(holders[label]) not in whole, holders)
    references = {id(holders[label]): (holder_labelled, (label,)) for label in outer}
    try:
        return pickling.dumps_referring(values, "the kept attributes", references)
    except pickle.PicklingError as error:
        raise pickle.PicklingError(
            f"{error}\nName a property in keep= instead, whose value can be pickled and whose setter puts it back."
        ) from error.__cause__


def unpickled(kept: bytes, holders: Mapping[str, Any]) -> dict[str, Any]:
    """The values that `pickled` was given. They refer to these holders in the place of the earlier ones."""
    token = _holders.set(holders)
    try:
        values: dict[str, Any] = pickle.loads(kept) if kept else {}
        return {name: pickle.loads(each.data) if type(each) is Packed else each for name, each in values.items()}
    finally:
        _holders.reset(token)


class KeptAttributes:
    """Those that `keep` names, in each layer of an env that has them, and those of the wrappers that envherd knows.

    Each goes by its layer's label and its path, as in "NormalizeReward.return_rms.mean".
    """

    def __init__(self, env: Any, keep: Collection[str]) -> None:
        self._env = env
        self._keep = keep
        self._lists: dict[str, tuple[Any, str]] = {}
        # How much of each list the caller has.
        self._sent: dict[str, int] = {}
        self.find_layers()

    def find_layers(self) -> None:
        """Call it again when a layer has been replaced."""
        keep = self._keep
        earlier = self._lists
        self._layers = labelled_layers(self._env)
        self._places: dict[str, tuple[Any, str]] = {}
        self._lists = {}
        for label, layer in self._layers.items():
            support = support_of(layer)
            # A wrapper may show an attribute of the env inside it through a property with no setter.
            named = [path for path in keep if not is_read_only(layer, path)]
            self._places.update({f"{label}.{path}": (layer, path) for path in (*support.lasting, *named)})
            self._lists.update({f"{label}.{path}": (layer, path) for path in support.lists if path not in keep})
        for name, (layer, _) in self._lists.items():
            if name not in earlier or earlier[name][0] is not layer:
                self._sent[name] = 0

    def __bool__(self) -> bool:
        return bool(self._places or self._lists)

    def names(self) -> set[str]:
        """Each as "Label.path"."""
        return {*self._places, *self._lists}

    def found(self) -> dict[str, bool]:
        """For each name of `keep` that some layer has, whether it can be put back."""
        found: dict[str, bool] = {}
        for path in self._keep:
            if holders := [layer for layer in self._layers.values() if has(layer, path)]:
                found[path] = not all(is_read_only(layer, path) for layer in holders)
        return found

    def capture(self) -> bytes:
        values = {name: read(layer, path) for name, (layer, path) in self._places.items()}
        return pickled({name: value for name, value in values.items() if value is not _ABSENT}, self._layers)

    def restore(self, kept: bytes) -> None:
        """The values of a wrapper that this env does not have are left out."""
        for name, value in unpickled(kept, self._layers).items():
            label, _, path = name.partition(".")
            if label in self._layers:
                write(self._layers[label], path, value)

    def take_appended(self) -> Appended:
        """What the lists have gained since this was last called."""
        appended = {}
        for name, (layer, path) in self._lists.items():
            entries = getattr(layer, path)
            offset = min(self._sent[name], len(entries))
            if len(entries) != self._sent[name]:
                appended[name] = offset, entries[offset:]
                self._sent[name] = len(entries)
        return appended

    def restore_lists(self, lists: Lists) -> None:
        for name, (layer, path) in self._lists.items():
            setattr(layer, path, list(lists.get(name, ())))
            self._sent[name] = len(lists.get(name, ()))
