"""The random generators that an env holds, as plain data."""

from __future__ import annotations

import gc
import random
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from envherd._runtime.worker.seeding import generator_states, set_generator_states
from envherd._vector.worker.layers import attribute, attribute_values, existing_dict, layers

_KINDS = frozenset({np.random.Generator, np.random.RandomState, random.Random})
_USUAL = "_np_random"


def _holders(env: Any) -> Iterator[Any]:
    yield from layers(env)
    yield from (getattr(env.unwrapped, name, None) for name in ("action_space", "observation_space"))


def _names(holder: Any) -> list[str]:
    """Of the attributes that hold a generator, and Gymnasium's own, which may come to."""
    usual = attribute(holder, _USUAL)
    names = [_USUAL] if usual is not None or isinstance(holder, gymnasium.Space) else []
    if sum(type(value) in _KINDS for value in attribute_values(holder)) > (usual is not None):
        attributes = getattr(holder, "__dict__", {})
        names += [name for name, value in attributes.items() if type(value) in _KINDS and name != _USUAL]
    return names


def _new_generator(kind: str, state: Any) -> Any:
    if kind == "Random":
        return random.Random()
    return getattr(np.random, kind)(getattr(np.random, state["bit_generator"])())


class Generators:
    """Finds them among the attributes of an env, of its wrappers and of its spaces."""

    def __init__(self, env: Any, with_globals: bool) -> None:
        self._env, self._with_globals = env, with_globals
        self._holders = list(_holders(env))
        self._emulator = attribute(env.unwrapped, "ale")
        self._lives = [each for each in self._holders if attribute(each, "was_real_done") is not None]
        getattr(env.unwrapped, "np_random", None)  # an unseeded one is made on first use
        self._places: list[tuple[int, str]] = []
        self._dicts: list[dict[str, Any]] = []
        self._size = -1

    @property
    def game_goes_on(self) -> bool:
        """Whether the next reset only follows a lost life, and so leaves the emulator as it is."""
        return bool(self._lives) and not self._lives[0].was_real_done

    def _count_attributes(self) -> int:
        return len(gc.get_referents(*self._holders)) + sum(map(len, self._dicts))

    def look_again(self) -> None:
        self._places = [(place, name) for place, holder in enumerate(self._holders) for name in _names(holder)]
        self._dicts = [each for each in map(existing_dict, self._holders) if each is not None]
        self._size = self._count_attributes()

    def capture(self) -> dict[str, Any]:
        if self._size != self._count_attributes():
            self.look_again()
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
        if self._with_globals:
            states["global"] = generator_states()
        if self._emulator is not None:  # sticky actions have a generator of their own, inside it
            states["emulator"] = self._emulator.cloneState(include_rng=True).__getstate__()
        return states

    def restore(self, states: dict[str, Any]) -> None:
        for place, name, kind, state in states["own"]:
            generator = attribute(self._holders[place], name)
            if type(generator).__name__ != kind:
                generator = _new_generator(kind, state)
                object.__setattr__(self._holders[place], name, generator)
            if kind == "Random":
                generator.setstate((state[0], tuple(state[1]), state[2]))
            elif kind == "Generator":
                generator.bit_generator.state = state
            else:
                generator.set_state(state)
        if "global" in states:
            set_generator_states(states["global"])
        if "emulator" in states and self._emulator is not None:
            kind_of_state: Any = type(self._emulator.cloneState())
            saved = kind_of_state.__new__(kind_of_state)
            saved.__setstate__(states["emulator"])
            self._emulator.restoreState(saved)
