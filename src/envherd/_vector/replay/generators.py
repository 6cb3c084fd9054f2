"""The random generators that an env holds, as plain data."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from envherd._runtime.worker.seeding import generator_states, set_generator_states
from envherd._vector.worker.packing import layers

_KINDS = frozenset({np.random.Generator, np.random.RandomState, random.Random})


def _holders(env: Any) -> Iterator[Any]:
    yield from layers(env)
    yield from (getattr(env.unwrapped, name, None) for name in ("action_space", "observation_space"))


class Generators:
    """Finds them among the attributes of an env, of its wrappers and of its spaces."""

    def __init__(self, env: Any, with_globals: bool) -> None:
        self._env, self._with_globals = env, with_globals
        self._holders = [getattr(holder, "__dict__", {}) for holder in _holders(env)]
        self._emulator = vars(env.unwrapped).get("ale")
        self._lives = [each for each in self._holders if "was_real_done" in each]
        getattr(env.unwrapped, "np_random", None)  # an unseeded one is made on first use
        self._places: list[tuple[int, str]] = []
        self._sizes: list[int] = []

    @property
    def game_goes_on(self) -> bool:
        """Whether the next reset only follows a lost life, and so leaves the emulator as it is."""
        return bool(self._lives) and not self._lives[0]["was_real_done"]

    def look_again(self) -> None:
        found = ((place, name, value) for place, holder in enumerate(self._holders) for name, value in holder.items())
        self._places = [(place, name) for place, name, value in found if type(value) in _KINDS or name == "_np_random"]
        self._sizes = list(map(len, self._holders))

    def capture(self) -> dict[str, Any]:
        if self._sizes != list(map(len, self._holders)):
            self.look_again()
        own: list[tuple[int, str, str, Any]] = []
        for place, name in self._places:
            generator: Any = self._holders[place].get(name)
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
            holder = self._holders[place]
            if kind == "Random":
                holder[name] = holder.get(name) or random.Random()
                holder[name].setstate((state[0], tuple(state[1]), state[2]))
                continue
            if type(holder.get(name)).__name__ != kind:
                holder[name] = getattr(np.random, kind)(getattr(np.random, state["bit_generator"])())
            if kind == "Generator":
                holder[name].bit_generator.state = state
            else:
                holder[name].set_state(state)
        if "global" in states:
            set_generator_states(states["global"])
        if "emulator" in states and self._emulator is not None:
            kind_of_state: Any = type(self._emulator.cloneState())
            saved = kind_of_state.__new__(kind_of_state)
            saved.__setstate__(states["emulator"])
            self._emulator.restoreState(saved)
