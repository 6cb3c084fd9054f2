"""Looks into an env and its wrappers without making them slower.

Once an object's `__dict__` has been asked for, CPython 3.11 takes a slower way to each of its attributes, which costs
CartPole a tenth of its speed. So nothing here asks for it.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from envherd._program import walk


def attribute(holder: Any, name: str) -> Any:
    """A stored attribute, or None. Neither a property nor `__getattr__` is run."""
    if isinstance(getattr(type(holder), name, None), property):
        return None
    try:
        return object.__getattribute__(holder, name)
    except AttributeError:
        return None


def existing_dict(holder: Any) -> dict[str, Any] | None:
    """An object's `__dict__`, if it seems to have been made already."""
    for each in gc.get_referents(holder):
        name = next(iter(each), None) if type(each) is dict else None
        if type(name) is str and attribute(holder, name) is each[name]:
            return getattr(holder, "__dict__", None)
    return None


def attribute_values(holder: Any) -> list[Any]:
    """All that an object holds, whether or not its attributes have moved into a `__dict__`."""
    own = existing_dict(holder)
    held = walk.referents(holder)
    return held if own is None else [*(each for each in held if each is not own), *own.values()]


def layers(env: Any) -> Iterator[Any]:
    """An env's wrappers, outermost first, and then the env."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = attribute(env, "env")
        inner = attribute(env, "aec_env") if inner is None else inner
        env = inner if _is_a_layer(type(inner)) else None


def _is_a_layer(kind: type) -> bool:
    """A layer's state is taken to be its attributes. So a grid or a name in `self.env` is only a value of its env."""
    return callable(getattr(kind, "step", None)) or walk.is_written_in_python(kind)


class Adapter:
    """A Gymnasium env around another library's `env`. It is its own `unwrapped`, which must be a Gymnasium env."""

    env: Any


def base_env(env: Any) -> Any:
    """The env inside all wrappers and adapters."""
    base = env.unwrapped
    return base.env.unwrapped if isinstance(base, Adapter) else base


def labelled_layers(env: Any) -> dict[str, Any]:
    """Each layer by the name of its class. A second layer of one name is "Name#2"."""
    found: dict[str, Any] = {}
    for layer in layers(env):
        name = label = type(layer).__name__
        number = 1
        while label in found:
            number += 1
            label = f"{name}#{number}"
        found[label] = layer
    return found
