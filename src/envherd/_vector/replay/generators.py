"""The random generators that an env holds, as plain data."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from envherd._runtime.worker.seeding import generator_states, set_generator_states
from envherd._vector.worker.layers import attribute, attribute_values, existing_dict, layers

_KINDS = frozenset({np.random.Generator, np.random.RandomState, random.Random})
# Gymnasium's interface is the property, and its own classes keep the generator and its seed behind it.
_PROPERTY = "np_random"
_USUAL = "_np_random"
SEED = "_np_random_seed"
_USUAL_PROPERTIES: Any = (gymnasium.Env.np_random, gymnasium.Wrapper.np_random, gymnasium.Space.np_random)


def _holders(env: Any) -> Iterator[Any]:
    yield from layers(env)
    yield from (getattr(env.unwrapped, name, None) for name in ("action_space", "observation_space"))


def _has_own_property(holder: Any) -> bool:
    """As an env has that wraps a simulator with a generator of its own, such as dm_control."""
    found = getattr(type(holder), _PROPERTY, None)
    return isinstance(found, property) and found not in _USUAL_PROPERTIES


def _names(holder: Any) -> list[str]:
    """Of the attributes that hold a generator, and Gymnasium's own, which may come to."""
    usual = attribute(holder, _USUAL)
    names = [_USUAL] if usual is not None or isinstance(holder, gymnasium.Space) else []
    if sum(type(value) in _KINDS for value in attribute_values(holder)) > (usual is not None):
        attributes = getattr(holder, "__dict__", {})
        names += [name for name, value in attributes.items() if type(value) in _KINDS and name != _USUAL]
    if _has_own_property(holder):
        names.append(_PROPERTY)
    return names


def _new_generator(kind: str, state: Any) -> Any:
    if kind == "Random":
        return random.Random()
    return getattr(np.random, kind)(getattr(np.random, state["bit_generator"])())


def _set_state(generator: Any, kind: str, state: Any) -> None:
    if kind == "Random":
        version, words, gauss = state
        generator.setstate((version, tuple(words), gauss))
    elif kind == "Generator":
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def validate_globals(states: Mapping[str, Any]) -> None:
    """Raise unless the global generators would take these states. It changes none of them."""
    _set_state(random.Random(), "Random", states["random"])
    _set_state(_new_generator("RandomState", states["numpy"]), "RandomState", states["numpy"])
    if "torch" in states:
        data = np.array(states["torch"], np.uint8)
        if (torch := sys.modules.get("torch")) is not None:
            torch.Generator().set_state(torch.from_numpy(data))


def validate(states: Mapping[str, Any]) -> None:
    """Raise unless `states` has the form that `Generators.capture` gives."""
    for place, name, kind, state in states["own"]:
        if not (isinstance(place, int) and isinstance(name, str) and kind in ("Random", "Generator", "RandomState")):
            raise ValueError(f"{(place, name, kind)} names no generator")
        if kind == "Random" or hasattr(np.random, state["bit_generator"]):  # other packages have bit generators too
            _set_state(_new_generator(kind, state), kind, state)
    if "global" in states:
        validate_globals(states["global"])


class Generators:
    """Finds them among the attributes of an env, of its wrappers and of its spaces."""

    def __init__(self, env: Any, with_globals: bool) -> None:
        self._base = env.unwrapped
        self.with_globals = with_globals
        self._holders = list(_holders(env))
        self._emulator = attribute(self._base, "ale")
        getattr(self._base, _PROPERTY, None)  # an unseeded one is made on first use
        self._places: list[tuple[int, str]] = []
        self._dicts: list[dict[str, Any]] = []
        self._size = -1

    def _count_attributes(self) -> int:
        return len(gc.get_referents(*self._holders)) + sum(map(len, self._dicts))

    def _look_again(self) -> None:
        self._places = [(place, name) for place, holder in enumerate(self._holders) for name in _names(holder)]
        self._dicts = [each for each in map(existing_dict, self._holders) if each is not None]
        self._size = self._count_attributes()

    def capture(self) -> dict[str, Any]:
        if self._size != self._count_attributes():
            self._look_again()
        own: list[tuple[int, str, str, Any]] = []
        for place, name in self._places:
            generator: Any = getattr(self._holders[place], name, None)
            if type(generator) is np.random.Generator:
                own.append((place, name, "Generator", generator.bit_generator.state))
            elif type(generator) is np.random.RandomState:
                own.append((place, name, "RandomState", generator.get_state(legacy=False)))
            elif type(generator) is random.Random:
                own.append((place, name, "Random", generator.getstate()))
        states: dict[str, Any] = {"own": own}
        if (seed := attribute(self._base, SEED)) is not None:
            states["seed"] = seed
        if self.with_globals:
            states["global"] = generator_states()
        if self._emulator is not None:  # sticky actions have a generator of their own, inside it
            states["emulator"] = self._emulator.cloneState(include_rng=True).__getstate__()
        return states

    def restore(self, states: dict[str, Any]) -> None:
        for place, name, kind, state in states["own"]:
            holder = self._holders[place]
            generator = getattr(holder, name, None) if name == _PROPERTY else attribute(holder, name)
            if type(generator).__name__ == kind:
                _set_state(generator, kind, state)
            else:
                generator = _new_generator(kind, state)
                _set_state(generator, kind, state)
                object.__setattr__(holder, name, generator)
        if "seed" in states:
            object.__setattr__(self._base, SEED, states["seed"])
        if "global" in states:
            set_generator_states(states["global"])
        if "emulator" in states and self._emulator is not None:
            kind_of_state: Any = type(self._emulator.cloneState())
            saved = kind_of_state.__new__(kind_of_state)
            saved.__setstate__(states["emulator"])
            self._emulator.restoreState(saved)
