"""In a worker: checksums of all that an env holds, which show the state that a replay has not brought back.

All of the user's own wrappers and envs is compared, with their classes and the globals that their code uses. What is
too large to read, or hides its state, is unknown, and so not the same. In a library's layer such an attribute, or one
that holds native objects, is the simulator, for which the replay's results must answer.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from envherd._env.proxy import Proxy
from envherd._program import walk
from envherd._program.checksums import NOTHING, WHOLE, Checksum, Checksums, module_of
from envherd._program.code import uses
from envherd._program.modules import is_users_class, is_users_function
from envherd._program.traits import Trait, having
from envherd._vector.replay import earlier_checksums, generators
from envherd._vector.replay.episodes import Digests
from envherd._vector.worker import wrappers
from envherd._vector.worker.layers import attribute, attribute_values, labelled_layers
from envherd._vector.worker.packing.packages import package_of
from envherd._vector.worker.packing.rule import is_stock_value

# How many objects of one attribute are read at each episode's start. For a saved state the limit is `WHOLE`.
_QUICK = 100
_NUMBERS = (bool, int, float)
# In the place of what a proxy could not read.
_UNREAD = object()
_SKIPPED = (generators.SEED, "_cached_spec", "spec")
_DESCRIBED = having(Trait.DESCRIBED_WRAPPERS)


class Differences(NamedTuple):
    """Places, such as "Label.attribute" or "the global train.STEPS", that are not what they were in another env.

    Attributes:
        lost: those that had changed as one of the envs ran, or may have.
        built: those that have been as they are since each env's first reset, as a pid or a port has.
        unknown: those among `lost` that could not be compared.
    """

    lost: tuple[str, ...] = ()
    built: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()


def _is_attribute(name: str) -> bool:
    """True for "Label.attribute". Other places are named in words, as in "the global train.STEPS"."""
    return " " not in name


def _is_users(code: Any) -> bool:
    return is_users_class(code) if walk.is_a(code, type) else is_users_function(code)


def _holds_function(checksum: Checksum) -> bool:
    """A function is told by its line, which an edit of the script since the save has moved."""
    return any(type(each) is FunctionType for each in checksum.code.values())


def _far_values(layer: Proxy, limit: int) -> dict[str, Any]:
    return {name: _UNREAD if number is None else number for name, number in layer._checksums(limit).items()}


def _remade_iterators(layer: Any, kept: Iterable[str]) -> Iterator[str]:
    """The attributes to which the setter of a kept property gives a new iterator, which reads unlike the old one."""
    for path in kept:
        setter = getattr(getattr(walk.in_class(type(layer), path), "fset", None), "__code__", None)
        for name in () if setter is None else uses(setter).attributes:
            if walk.in_class(type(attribute(layer, name)), "__next__") is not walk.MISSING:
                yield name


class Attributes:
    """Tells the places that change as an env runs from those that do not, by a first look after its first reset.

    To list an object's attributes makes it slower (see `layers.py`). So an env that is all Gymnasium's is listed only
    when a call or a saved state needs that, or when a function that a wrapper was given can get at it.
    """

    def __init__(self, env: Any, kept: Collection[str], saved: Callable[[], Iterable[Any]] = tuple) -> None:
        """`saved` gives the generators and spaces whose states are put back."""
        self._env = env
        self._saved = saved
        self._checksums = Checksums()
        # By place, its checksum at the first look. A place whose checksum is no longer this one has changed.
        self._first: dict[str, int | None] = {}
        # The checksums from before the first reset that go into `_first`: see `before_reset`.
        self._before_reset: dict[str, int | None] = {}
        # The classes' attributes and globals that came into reach after that look. They may have changed before.
        self._late: set[str] = set()
        # Those that have passed the limit at a reset. They are not tried at each later one.
        self._too_large: set[str] = set()
        self._unknown: dict[str, None] = {}  # those among them that are not the simulator
        # The floats and arrays of the user's layers. If one differs between two envs it is lost, even if it never
        # changed: it may be a world that was drawn at the build. An integer may just be a pid or a port.
        self._quantities: set[str] = set()
        self._has_been_reset = False
        self._is_listed = False  # whether all of the layers' attributes are read, or only those in `_given`
        self.find_layers(kept)

    def find_layers(self, kept: Collection[str]) -> None:
        """Call it again when a layer has been replaced."""
        self._layers = labelled_layers(self._env)
        self._ids = set(map(id, self._layers.values()))
        self._kept = kept
        self._is_known = all(package_of(layer) in having(Trait.REPLAYABLE) for layer in self._layers.values())
        # The labels of the layers whose unreadable attributes count as a simulator. A proxy reports none of those.
        self._libraries = {
            label
            for label, layer in self._layers.items()
            if not (is_users_class(type(layer)) or isinstance(layer, Proxy))
        }
        self._checksums.meet(map(type, self._layers.values()))
        self.find_places()

    def find_places(self) -> None:
        """Of a layer that is not listed, only what other code has given it or may assign counts."""
        self._listed: list[tuple[str, Any, set[str]]] = []
        self._given: list[tuple[str, Any, str]] = []
        for label, layer in self._layers.items():
            is_described = isinstance(layer, gymnasium.Wrapper) and package_of(layer) in _DESCRIBED
            skipped = {*_SKIPPED, *wrappers.support_of(layer).incidental}
            if self._is_listed and not is_described:
                kept = [name.partition(".")[2] for name in self._kept]
                self._listed.append((label, layer, skipped.union(_remade_iterators(layer, kept))))
                continue
            names = [name for name in self._checksums.assigned - skipped if type(attribute(layer, name)) in _NUMBERS]
            if not all(id(each) in self._ids or is_stock_value(each) for each in attribute_values(layer)):
                names += (name for name, value in walk.attributes(layer).items() if not is_stock_value(value))
            self._given += ((f"{label}.{name}", layer, name) for name in sorted(names))

    def _values(self, with_kept: bool = False, limit: int = WHOLE) -> dict[str, Any]:
        """By place. A kept function always counts: it may be pickled by name, which leaves its state behind."""
        values = {name: attribute(layer, key) for name, layer, key in self._given}
        for label, layer, skipped in self._listed:
            own = _far_values(layer, limit) if isinstance(layer, Proxy) else walk.attributes(layer)
            for key in (key for key in own if key not in skipped):
                values[key if isinstance(layer, Proxy) and not _is_attribute(key) else f"{label}.{key}"] = own[key]
        return {name: each for name, each in values.items() if with_kept or name not in self._kept or callable(each)}

    def _take(self, limit: int, skipped: Collection[str] = ()) -> dict[str, Checksum]:
        shut = self._ids.union(map(id, self._saved()))
        values = self._values(with_kept=limit == WHOLE, limit=limit)  # these may hold code that has state elsewhere
        found = self._checksums.take(values.items(), lambda value: id(value) in shut, limit, skipped)
        for name, checksum in found.items():
            checksum.is_whole &= values.get(name) is not _UNREAD
        for name in self._kept:
            if not callable(values.get(name)):
                found.pop(name, None)
        return found

    def _is_simulator(self, name: str, checksum: Checksum) -> bool:
        """For a place that could not all be read."""
        if name.partition(".")[0] not in self._libraries:
            return False
        return not any(map(_is_users, checksum.code.values())) and all(name != each[0] for each in self._given)

    def _numbers(self, found: dict[str, Checksum]) -> dict[str, int | None]:
        """None stands for what is unknown."""
        return {
            name: checksum.number if checksum.is_whole else None
            for name, checksum in found.items()
            if (checksum.is_whole and not checksum.has_native) or not self._is_simulator(name, checksum)
        }

    def _look(self) -> dict[str, int | None]:
        """The checksums of what is watched. It lists the layers if one is unknown, or given code can get at one."""
        if not (self._is_listed or self._is_known):
            return self._list()
        found = self._take(WHOLE) if self._is_listed or self._given else {}
        is_reached = any(not self._ids.isdisjoint(checksum.stopped_at) for checksum in found.values())
        return self._list() if is_reached and not self._is_listed else self._numbers(found)

    def _list(self) -> dict[str, int | None]:
        self._is_listed = True
        self.find_places()
        return self._numbers(self._take(WHOLE))

    def look_first(self) -> None:
        """List the layers, and take the first look at the places that this adds. A call or a save needs it."""
        if not self._is_listed:
            self._first = {**self._list(), **self._first}

    def before_reset(self) -> None:
        """The first look comes after the first reset, and so would miss two kinds of change, which this notes.

        One is an attribute that a call has changed by now. The other is a class or a global that this reset changes.
        """
        if self._has_been_reset:
            return
        has_been_called = self._is_listed
        for name, number in self._look().items():
            if not _is_attribute(name) or (has_been_called and self._first.get(name, NOTHING) != number):
                self._before_reset[name] = self._first.get(name, NOTHING if _is_attribute(name) else number)

    def after_reset(self) -> None:
        if not self._has_been_reset:
            self._has_been_reset = True
            self.find_places()
            self._first = {**self._look(), **self._before_reset}
            own = (each for each in self._values().items() if each[0].partition(".")[0] not in self._libraries)
            self._quantities = {name for name, value in own if walk.is_a(value, float | np.floating | np.ndarray)}

    def _has_changed(self, name: str, number: int | None) -> bool:
        """A class or a global that comes into reach later gets its first look then."""
        if name not in self._first:
            self._first[name] = NOTHING if _is_attribute(name) else number
            if not _is_attribute(name) and number != NOTHING:
                self._late.add(name)
        return self._first[name] != number

    def digests(self, thorough: bool = False, at_reset: bool = False) -> Digests | None:
        """None if nothing is watched."""
        if not (self._is_listed or self._given):
            return None
        found = self._take(WHOLE) if thorough else self._take(_QUICK, self._too_large)
        now = self._numbers(found)
        if at_reset:
            self._too_large.update(name for name, checksum in found.items() if not checksum.is_whole)
            self._unknown.update({name: None for name, number in now.items() if number is None})
        unknown = [] if thorough else [name for name in self._unknown if name not in found]
        digests = Digests({}, {}, thorough, unknown)
        for name, number in now.items():
            if number is None:
                unknown.append(name)
            elif self._has_changed(name, number):
                digests.changed[name] = number
            elif thorough or name in self._quantities or name in self._late:
                digests.unchanged[name] = number
        return digests

    def import_modules(self, digests: Digests) -> None:
        """Import the modules that the other env imported as it ran, so that their globals can be compared."""
        names = [*digests.changed, *digests.unchanged]
        missing = set(filter(None, map(module_of, names))) - sys.modules.keys()
        self._late.update(name for name in names if module_of(name) in missing)
        for module in sorted(missing):
            with contextlib.suppress(Exception):  # what that env had changed there then counts as lost
                importlib.import_module(module)

    def compare(self, digests: Digests) -> Differences:
        """With those of the env whose episode this one has replayed."""
        self.look_first()
        self.find_places()
        found = self._take(WHOLE)
        now = self._numbers(found)
        values = self._values()
        theirs = {**digests.changed, **digests.unchanged}
        if digests.unknown is None:
            differing = earlier_checksums.differing(values, theirs, digests.thorough, self._ids)
        else:
            # What has come to be since the save counts too, unless a library's env has made it, as it does to render.
            new = (name for name in now if digests.thorough and name.partition(".")[0] not in self._libraries)
            theirs = {**{name: NOTHING for name in new if self._has_changed(name, now[name])}, **theirs}
            differing = [name for name in theirs if now.get(name, NOTHING) != theirs[name]]
        unknown = [name for name in digests.unknown or () if name not in self._kept]
        lost = []
        built = []
        for name in differing:
            if name in unknown or (name not in now and (name in found or name in self._kept)):
                continue
            is_as_built = name in digests.unchanged and not self._has_changed(name, now.get(name, NOTHING))
            if not is_as_built or name in self._quantities or (name in self._late and name in now):
                lost.append(name)
            elif name in now and not _holds_function(found[name]):
                built.append(name)
        return Differences((*lost, *unknown), tuple(built), tuple(unknown))


def described(names: Collection[str], unknown: Collection[str] = ()) -> str:
    """The places, and what would keep them. Those that are `unknown` could not be compared."""
    sentences = []
    if differing := [name for name in names if name not in unknown]:
        sentences.append(f"{', '.join(differing)} {'differs' if len(differing) == 1 else 'differ'} from before")
    if unknown:
        sentences.append(f"{', '.join(unknown)} may differ, being too large to compare or hiding how far it has come")
    if keep := list(dict.fromkeys(name.partition(".")[2] for name in names if _is_attribute(name))):
        sentences.append(f"To put that back, pass keep={keep!r}")
    if not all(map(_is_attribute, names)):
        sentences.append(
            "A global or a class's attribute cannot be put back: make it an attribute of the env or a wrapper, and "
            "name that in keep=. If it is only a cache, use functools.cache"
        )
    if unknown:
        sentences.append("An array that never changes is read only once if you set its flags.writeable to False")
    return ". ".join(sentences)
