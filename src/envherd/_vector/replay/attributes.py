"""In a worker: checksums of an env's plain attributes, which show the state that a replay has not brought back.

A plain value is a number, text, None, a NumPy array, or a container or a Python object that holds only plain values.
"""

from __future__ import annotations

import enum
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from envherd._env.proxy import Proxy
from envherd._vector.replay import generators
from envherd._vector.replay.episodes import Digests
from envherd._vector.worker import wrappers
from envherd._vector.worker.layers import attribute, labelled_layers

# How many entries of one attribute are read, at each episode's start and for a saved state. An entry of an array
# counts as a 64th. Of a larger value only the size is compared.
_QUICK_BUDGET = 64
_THOROUGH_BUDGET = 250_000
_MAX_DEPTH = 8
_ATOMS = (type(None), bool, int, float, complex, enum.Enum)
# Their envs are known to need no first look until a call is made: see `Attributes`.
_KNOWN_PACKAGES = (*wrappers.PACKAGES, "ale_py")


class _NotPlain(Exception):
    pass


def _is_written_in_python(kind: Any) -> bool:
    """A class with a native base has that one's `__new__`, and may hold more than its attributes show."""
    return kind.__new__ is object.__new__


class _Checksum:
    """Equal values give the same in every process."""

    def __init__(self, budget: float, layers: Collection[int] = ()) -> None:
        """`layers` are the ids of the env and its wrappers, which are compared one by one and never as values."""
        self._budget = budget
        self._layers = layers

    def _affords(self, entries: float) -> bool:
        if entries > self._budget:
            return False
        self._budget -= entries
        return True

    def of(self, value: Any, depth: int = 0) -> int:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _ATOMS):
            return zlib.crc32(repr(value).encode())
        if isinstance(value, str | bytes | bytearray):
            if not self._affords(len(value) / 64):
                return len(value)
            return zlib.crc32(value.encode(errors="surrogatepass") if isinstance(value, str) else value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            shape = zlib.crc32(repr(value.shape).encode())
            return zlib.crc32(value.tobytes(), shape) if self._affords(value.size / 64) else shape
        if depth == _MAX_DEPTH or id(value) in self._layers:
            raise _NotPlain
        if isinstance(value, SimpleNamespace) or _is_written_in_python(type(value)):
            value = attribute(value, "__dict__")
        if not isinstance(value, list | tuple | deque | dict | set | frozenset):
            raise _NotPlain
        if not self._affords(len(value)):
            return len(value)
        if isinstance(value, set | frozenset):  # their order differs between processes, so each entry stands alone
            parts = sorted(_Checksum(_QUICK_BUDGET, self._layers).of(entry, depth + 1) for entry in value)
        elif isinstance(value, dict):  # and so may that of a dict which was filled from a set
            parts = sorted(zlib.crc32(b"%d" % self.of(key, depth + 1), self.of(value[key], depth + 1)) for key in value)
        else:
            parts = [self.of(entry, depth + 1) for entry in value]
        return zlib.crc32(repr(parts).encode())


def _package(layer: Any) -> str:
    return type(layer).__module__.partition(".")[0]


class Differences(NamedTuple):
    """Attributes, as "Label.attribute", that are not what they were in another env.

    Attributes:
        lost: those that had changed as one of the envs ran.
        built: those that have been as they are since each env's first reset, as a pid or a port has.
    """

    lost: tuple[str, ...] = ()
    built: tuple[str, ...] = ()


class Attributes:
    """Tells the attributes that change as an env runs from those that do not, by a first look after its first reset.

    To list an object's attributes makes it slower (see `layers.py`). So an env that is all Gymnasium's gets its first
    look only when a call or a saved state needs one.
    """

    def __init__(self, env: Any, kept: Collection[str]) -> None:
        self._env = env
        self.find_layers(kept)
        # By `thorough`, what the first look found.
        self._first: dict[bool, dict[str, int]] = {}
        self._before_calls: dict[bool, dict[str, int]] = {}
        self._has_been_reset = False

    def find_layers(self, kept: Collection[str]) -> None:
        """Again when one has been replaced."""
        layers = labelled_layers(self._env)
        self._known = all(_package(layer) in _KNOWN_PACKAGES for layer in layers.values())
        self._kept = kept
        self._ids = set(map(id, layers.values()))
        self._layers = {
            label: layer
            for label, layer in layers.items()
            if not (isinstance(layer, gymnasium.Wrapper) and _package(layer) in wrappers.PACKAGES)
        }

    def _values(self) -> Iterator[tuple[str, Any]]:
        for label, layer in self._layers.items():
            skipped = (*wrappers.support_of(layer).incidental, generators.SEED, "_cached_spec", "spec")
            values = layer._checksums() if isinstance(layer, Proxy) else getattr(layer, "__dict__", {})
            for name, value in values.items():
                if name not in skipped:
                    yield f"{label}.{name}", value

    def _checksums(self, thorough: bool) -> dict[str, int | None]:
        """None stands for a value that is not plain."""
        found: dict[str, int | None] = {}
        for name, value in self._values():
            try:
                found[name] = _Checksum(_THOROUGH_BUDGET if thorough else _QUICK_BUDGET, self._ids).of(value)
            except _NotPlain:
                found[name] = None
        return found

    def _plain(self, thorough: bool) -> dict[str, int]:
        return {name: checksum for name, checksum in self._checksums(thorough).items() if checksum is not None}

    def look_first(self) -> None:
        if not self._first:
            self._first = {thorough: self._plain(thorough) for thorough in (False, True)}

    def before_reset(self) -> None:
        """A call before the first reset has needed an early look. Of that, only what the calls changed is to stay."""
        if self._has_been_reset:
            return
        for thorough, first in self._first.items():
            changed = [name for name, checksum in self._plain(thorough).items() if first.get(name) != checksum]
            self._before_calls[thorough] = {name: first.get(name, -1) for name in changed}

    def after_reset(self) -> None:
        if self._has_been_reset:
            return
        self._has_been_reset = True
        self._first = {}
        if not self._known or any(self._before_calls.values()):
            self.look_first()
        for thorough, first in self._first.items():
            first.update(self._before_calls.get(thorough, {}))

    def digests(self, thorough: bool = False) -> Digests | None:
        """None before the first look."""
        if not self._first:
            return None
        first = self._first[thorough]
        digests = Digests({}, {}, thorough)
        for name, checksum in self._plain(thorough).items():
            if first.get(name) != checksum:
                digests.changed[name] = checksum
            elif thorough:
                digests.unchanged[name] = checksum
        return digests

    def compare(self, digests: Digests) -> Differences:
        """With those of the env whose episode this one has replayed."""
        self.look_first()
        now = self._checksums(digests.thorough)
        first = self._first[digests.thorough]
        lost = []
        built = []
        for name, checksum in {**digests.changed, **digests.unchanged}.items():
            # A value that is no longer plain, such as a window in the place of None, cannot be compared.
            if name in self._kept or now.get(name, -1) in (None, checksum):
                continue
            if name in digests.unchanged and now.get(name) == first.get(name):
                built.append(name)
            else:
                lost.append(name)
        return Differences(tuple(lost), tuple(built))


def described(names: Collection[str]) -> str:
    """The attributes, and the option that would keep them."""
    keep = list(dict.fromkeys(name.partition(".")[2] for name in names))
    verb = "differs" if len(names) == 1 else "differ"
    return f"{', '.join(names)} {verb} from before. To put that back, pass keep={keep!r}"
