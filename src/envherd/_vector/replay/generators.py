"""Finds the random generators that an env holds, to save them and to put them back."""

from __future__ import annotations

import contextlib
import functools
import gc
import pickle
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import gymnasium

from envherd._env.proxy import Proxy
from envherd._program import walk
from envherd._program.description import is_global_generator
from envherd._program.modules import is_users_class
from envherd._runtime.worker.randomness import generators
from envherd._runtime.worker.randomness.generators import kind_of, state_of
from envherd._vector.worker.layers import attribute, attribute_values, existing_dict, layers

# The search for generators in one attribute looks at so many entries, the outermost first.
_MAX_ENTRIES = 256
# Gymnasium's interface is the property, and its own classes keep the generator and its seed behind it.
_PROPERTY = "np_random"
_USUAL = "_np_random"
SEED = "_np_random_seed"
# A wrapper's copy of its constructor's arguments, from which nothing draws.
_ARGUMENTS = "_saved_kwargs"
_SPACES = ("action_space", "observation_space", "_action_space", "_observation_space")
_USUAL_PROPERTIES: Any = (gymnasium.Env.np_random, gymnasium.Wrapper.np_random, gymnasium.Space.np_random)


# Where a holder has a generator: an attribute, or an attribute and then keys. The keys may lead to a space.
Path = str | tuple[Any, ...]


def _parts(value: Any) -> dict[Any, Any]:
    """By key, what a container, a space, a function or an object of the user's holds."""
    if isinstance(value, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        value = value.spaces
    is_container = walk.is_a(value, (dict, *walk.SEQUENCES))
    if is_container and len(value) > _MAX_ENTRIES:
        return {}
    is_code = walk.is_a(value, (FunctionType, MethodType, BuiltinMethodType, functools.partial))
    if not (is_container or is_code or type(value) is SimpleNamespace or is_users_class(type(value))):
        return {}
    return {key: part for _, key, part in walk.parts(value) if type(key) in (str, int)}


def _keys_to_generators(attribute_value: Any, others: set[int]) -> Iterator[tuple[Any, ...]]:
    """The ways to each generator, and to each space, which may come to have one. None leads through `others`."""
    entries: list[tuple[tuple[Any, ...], Any]] = [((), attribute_value)]
    for keys, value in entries:  # it grows
        if walk.is_atom(value) or id(value) in others or is_global_generator(value) or walk.is_a(value, type):
            continue
        if kind_of(value) is not None or walk.is_a(value, gymnasium.Space):
            yield keys
        if len(entries) + len(parts := _parts(value)) <= _MAX_ENTRIES:
            entries += [((*keys, key), part) for key, part in parts.items()]


def _found_at(holder: Any, path: Path) -> Any:
    """None if the holder has nothing there."""
    if isinstance(path, str):
        return getattr(holder, path, None) if path == _PROPERTY else attribute(holder, path)
    return functools.reduce(_part, path[1:], attribute(holder, path[0]))


def _part(value: Any, key: Any) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        if type(value) is dict:  # the usual case, which `_parts` would copy at each reset
            return value[key]
        return value[key] if walk.is_a(value, (list, tuple, gymnasium.Space)) else _parts(value)[key]
    return None


def _has_own_property(holder: Any) -> bool:
    """As an env has that wraps a simulator with a generator of its own, such as dm_control."""
    found = getattr(type(holder), _PROPERTY, None)
    return isinstance(found, property) and found not in _USUAL_PROPERTIES


def _paths(holder: Any, others: set[int]) -> list[Path]:
    """Where a holder has generators, and where a space will make its own. `others` are the ids of all holders."""
    usual = attribute(holder, _USUAL)
    paths: list[Path] = [_USUAL] if usual is not None or isinstance(holder, gymnasium.Space) else []
    arguments = attribute(holder, _ARGUMENTS)
    values = (value for value in attribute_values(holder) if value is not usual and value is not arguments)
    if any(next(_keys_to_generators(value, others), None) is not None for value in values):
        for name, value in walk.attributes(holder).items():
            for keys in _keys_to_generators(value, others) if name not in (_USUAL, _ARGUMENTS) else ():
                paths.append(name if kind_of(value) else (name, *keys))
    if _has_own_property(holder):
        paths.append(_PROPERTY)
    return paths


def validate(states: Mapping[str, Any]) -> None:
    """Raise unless `states` has the form that `Generators.capture` gives."""
    for place, name, kind, state in states["own"]:
        if not (isinstance(place, int) and isinstance(name, str | tuple) and kind in generators.KINDS):
            raise ValueError(f"{(place, name, kind)} names no generator")
        generators.validate(kind, state)
    if "global" in states:
        generators.validate_globals(states["global"])


def _put_back(holder: Any, path: Path, kind: str, state: Any, done: dict[int, Any]) -> None:
    """`done` has, by id, the generators that have been given their states.

    An entry of a container that this env has yet to fill is left out.
    """
    found = _found_at(holder, path)
    if isinstance(found, gymnasium.Space):
        _put_back(found, _USUAL, kind, state, done)
        return
    if kind_of(found) == kind and (id(found) not in done or path == _PROPERTY):
        generators.set_state(found, kind, state)
        done[id(found)] = found
        return
    generator = generators.with_state(kind, state)
    # A new env may have one generator in two places, where the saved env had come to have two.
    if kind_of(found) == kind and pickle.dumps(state_of(found, kind)) == pickle.dumps(state_of(generator, kind)):
        return
    if isinstance(path, str):
        object.__setattr__(holder, path, generator)
    elif found is not None and len(path) > 1 and isinstance(container := _found_at(holder, path[:-1]), dict | list):
        container[path[-1]] = generator
    elif len(path) > 1 and isinstance(path[-1], str) and is_users_class(type(owner := _found_at(holder, path[:-1]))):
        object.__setattr__(owner, path[-1], generator)


class Generators:
    """Finds them among the attributes of an env and its wrappers, and inside the containers, spaces, closures and
    objects of the user's there."""

    def __init__(self, env: Any, with_globals: bool) -> None:
        self._env = env
        self.with_globals = with_globals
        self._built_layers = len(list(layers(env)))
        self.find_holders()

    def find_holders(self) -> None:
        """Call it again when a layer has been replaced.

        A state names each holder by its place in the list. So the two spaces keep theirs, however many layers there
        come to be.
        """
        self._base = self._env.unwrapped
        found = list(layers(self._env))
        found += [None] * (self._built_layers - len(found))
        spaces = [getattr(self._base, name, None) for name in _SPACES[:2]]
        self._holders = [*found[: self._built_layers], *spaces, *found[self._built_layers :]]
        self._users = {place for place, holder in enumerate(self._holders) if is_users_class(type(holder))}
        self._emulator = attribute(self._base, "ale")
        getattr(self._base, _PROPERTY, None)  # an unseeded one is made on first use
        self._places: list[tuple[int, Path]] = []
        self._dicts: list[dict[str, Any]] = []
        self._size = -1

    def _count_attributes(self) -> int:
        return len(gc.get_referents(*self._holders)) + sum(map(len, self._dicts))

    def look_again(self) -> None:
        ids = set(map(id, self._holders))
        self._places = [(place, path) for place, holder in enumerate(self._holders) for path in _paths(holder, ids)]
        self._dicts = [each for each in map(existing_dict, self._holders) if each is not None]
        self._size = self._count_attributes()

    def objects(self) -> list[Any]:
        """The generators whose states `capture` takes. A space stands for its own, unless it is the user's."""
        if self._size < 0:
            self.look_again()
        found = list(self._holders)
        for place, path in self._places:
            each = _found_at(self._holders[place], path)
            if type(path) is tuple and path[0] not in _SPACES and isinstance(each, gymnasium.Space):
                is_users = place in self._users or callable(attribute(self._holders[place], path[0]))
                each = attribute(each, _USUAL) if is_users else each
            found.append(each)
        return found

    def capture(self) -> dict[str, Any]:
        if self._size != self._count_attributes():
            self.look_again()
        own: list[tuple[int, Path, str, Any]] = []
        for place, path in self._places:
            generator = _found_at(self._holders[place], path)
            if isinstance(generator, gymnasium.Space):
                generator = attribute(generator, _USUAL)
            if (kind := kind_of(generator)) is not None:
                own.append((place, path, kind, state_of(generator, kind)))
        states: dict[str, Any] = {"own": own}
        if (seed := attribute(self._base, SEED)) is not None:
            states["seed"] = seed
        if self.with_globals:
            states["global"] = generators.global_states()
        if self._emulator is not None:  # sticky actions have a generator of their own, inside it
            states["emulator"] = self._emulator.cloneState(include_rng=True).__getstate__()
        if isinstance(self._base, Proxy):
            states["external"] = self._base._generator_states()
        return states

    def restore(self, states: dict[str, Any]) -> None:
        done: dict[int, Any] = {}
        for place, path, kind, state in states["own"]:
            if place < len(self._holders) and self._holders[place] is not None:
                _put_back(self._holders[place], path, kind, state, done)
        if "seed" in states:
            object.__setattr__(self._base, SEED, states["seed"])
        if "global" in states:
            generators.set_global_states(states["global"])
        if "external" in states and isinstance(self._base, Proxy):
            self._base._set_generator_states(states["external"])
        if "emulator" in states and self._emulator is not None:
            kind_of_state: Any = type(self._emulator.cloneState())
            saved = kind_of_state.__new__(kind_of_state)
            saved.__setstate__(states["emulator"])
            self._emulator.restoreState(saved)
