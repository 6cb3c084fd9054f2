"""In a worker: saves and puts back the attributes that outlive an episode."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Collection, Mapping
from typing import Any

from envherd._runtime.serialization import pickling
from envherd._vector.replay.episodes import Appended, Lists
from envherd._vector.worker.layers import labelled_layers
from envherd._vector.worker.wrappers import support_of

_ABSENT = object()


def read(holder: Any, path: str) -> Any:
    """The value at a dotted path, or `_ABSENT`. What a wrapper's `__getattr__` forwards is not its own."""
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


def write(holder: Any, path: str, value: Any) -> None:
    parents, _, name = path.rpartition(".")
    setattr(read(holder, parents) if parents else holder, name, value)


def is_read_only(holder: Any, path: str) -> bool:
    parents, _, name = path.rpartition(".")
    found = inspect.getattr_static(type(read(holder, parents) if parents else holder), name, None)
    return isinstance(found, property) and found.fset is None


def pickled(values: Mapping[str, Any]) -> bytes:
    """The kept values as `Snapshot` has them."""
    try:
        return pickling.dumps(values, "the kept attributes") if values else b""
    except pickle.PicklingError as error:
        raise pickle.PicklingError(
            f"{error}\nName a property in keep= instead, whose value can be pickled and whose setter puts it back."
        ) from error.__cause__


class KeptAttributes:
    """Those that `keep` names, in each layer of an env that has them, and those of the wrappers that envherd knows.

    Each goes by its layer's label and its path, as in "NormalizeReward.return_rms.mean".
    """

    def __init__(self, env: Any, keep: Collection[str]) -> None:
        self._layers = labelled_layers(env)
        self._keep = keep
        self._places: dict[str, tuple[Any, str]] = {}
        self._lists: dict[str, tuple[Any, str]] = {}
        for label, layer in self._layers.items():
            support = support_of(layer)
            # A wrapper may show an attribute of the env inside it through a property with no setter.
            named = [path for path in keep if not is_read_only(layer, path)]
            self._places.update({f"{label}.{path}": (layer, path) for path in (*support.lasting, *named)})
            self._lists.update({f"{label}.{path}": (layer, path) for path in support.lists if path not in keep})
        # How much of each list the caller has.
        self._sent = dict.fromkeys(self._lists, 0)

    def __bool__(self) -> bool:
        return bool(self._places or self._lists)

    def names(self) -> set[str]:
        """The attributes of which all or a part is kept, as "Label.attribute"."""
        return {".".join(name.split(".")[:2]) for name in (*self._places, *self._lists)}

    def found(self) -> dict[str, bool]:
        """For each name of `keep` that some layer has, whether it can be put back."""
        found: dict[str, bool] = {}
        for path in self._keep:
            if holders := [layer for layer in self._layers.values() if has(layer, path)]:
                found[path] = not all(is_read_only(layer, path) for layer in holders)
        return found

    def capture(self) -> bytes:
        values = {name: read(layer, path) for name, (layer, path) in self._places.items()}
        return pickled({name: value for name, value in values.items() if value is not _ABSENT})

    def restore(self, kept: bytes) -> None:
        """The values of a wrapper that this env does not have are left out."""
        for name, value in (pickle.loads(kept) if kept else {}).items():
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
