"""Seeds, saves and puts back the random generators of the env and of its process."""

from __future__ import annotations

import array
import random
import sys
from typing import Any

from envherd._external.far.codec import np


def seed_each(python: int, numpy: int | list[int], torch: int) -> None:
    random.seed(python)
    if np is not None:
        np.random.seed(numpy)
    if hasattr(sys.modules.get("torch"), "manual_seed"):
        sys.modules["torch"].manual_seed(torch)


def _is_modern(value: Any) -> bool:
    return isinstance(value, getattr(np.random, "Generator", ()))


def _is_generator(value: Any) -> bool:
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    return np is not None and (isinstance(value, np.random.RandomState) or _is_modern(value))


def find_generators(layers: list[Any]) -> dict[str, Any]:
    """The global ones, and those that are attributes of a layer or of the env's spaces."""
    found = {"random": random}
    if np is not None:
        found["numpy"] = np.random
    if hasattr(sys.modules.get("torch"), "default_generator"):
        found["torch"] = sys.modules["torch"].default_generator
    spaces = [getattr(layers[-1], name, None) for name in ("action_space", "observation_space")]
    for holder in (layers[-1], *spaces):
        getattr(holder, "np_random", None)  # an unseeded one is made on first use
    for place, holder in enumerate([*spaces, *layers]):
        attributes = getattr(holder, "__dict__", {})
        found.update({f"{place}.{name}": value for name, value in attributes.items() if _is_generator(value)})
    return found


def _state(name: str, generator: Any) -> Any:
    if name == "torch":
        return bytes(generator.get_state().tolist())
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return version, array.array("I", words).tobytes(), gauss
    return generator.bit_generator.state if _is_modern(generator) else generator.get_state()


def generator_states(layers: list[Any]) -> dict[str, Any]:
    return {name: _state(name, generator) for name, generator in find_generators(layers).items()}


def set_generator_states(layers: list[Any], states: dict[str, Any]) -> None:
    """A generator that this env has yet to make is left out. The replay then shows whether that mattered."""
    for name, generator in find_generators(layers).items():
        if name not in states:
            continue
        state = states[name]
        if name == "torch":
            generator.set_state(sys.modules["torch"].ByteTensor(list(state)))
        elif hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(array.array("I", state[1])), state[2]))
        elif _is_modern(generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)
