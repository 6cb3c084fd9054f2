"""Judges whether an env can share a process without its results showing it."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from envherd._program import walk
from envherd._program.modules import is_users_class
from envherd._vector.worker.layers import attribute_values, base_env, layers
from envherd._vector.worker.packing.packages import NEVER_DRAW, PACKABLE_ENVS, comes_from, package_of
from envherd._vector.worker.packing.shared_state import SharedState, class_members

_BASES = NEVER_DRAW | {"builtins", "typing", "abc"}


def is_known(env: Any) -> bool:
    """Whether the env itself, under its wrappers, is known to share a process safely."""
    declared = getattr(env, "metadata", {}).get("envherd_pack")
    if declared is not None:
        return bool(declared)
    # A process has only one pygame window.
    return comes_from(type(base_env(env)), PACKABLE_ENVS) and getattr(env, "render_mode", None) != "human"


@functools.lru_cache(maxsize=256)
def _is_stock_class(cls: type) -> bool:
    """Whether it comes from a module that never draws, and has not been patched."""
    functions = (each for base in cls.__mro__ for each in vars(base).values() if type(each) is FunctionType)
    return all(comes_from(each, _BASES) for each in (*cls.__mro__, *functions))


def is_stock_value(value: Any) -> bool:
    kind = type(value)
    if kind in walk.ATOMS or kind is np.ndarray:
        return True
    if issubclass(kind, type):
        return comes_from(value, _BASES) or package_of(value) == "numpy"
    if kind is FunctionType:
        return comes_from(value, _BASES) and all(is_stock_value(part) for part in _closure(value) if part is not value)
    may_be_global = issubclass(kind, ModuleType | random.Random | np.random.RandomState)
    return not (may_be_global or callable(value) or is_users_class(kind))


def _closure(function: FunctionType) -> Iterator[Any]:
    return (part.value for part in walk.parts(function) if part.form is walk.Form.VARIABLE)


def is_stock(env: Any) -> bool:
    """Whether it is made only of layers that never draw from a global generator, and holds no code from elsewhere."""
    return all(
        _is_stock_class(type(layer)) and all(map(is_stock_value, attribute_values(layer)))  # type: ignore[arg-type]
        for layer in layers(env)
    )


def _class_containers(cls: type) -> list[str]:
    """A known env only reads these, such as Acrobot's list of torques. A wrapper may write to them through the env."""
    members = ((base, *member) for base in cls.__mro__ for member in class_members(base))
    return [
        f"{base.__name__}.{key}" for base, key, value in members if isinstance(value, list | dict | set | np.ndarray)
    ]


class Judge:
    """Applies the rule for a known env's wrappers: they pack if they can reach nothing shared that can change."""

    def __init__(self) -> None:
        self._modules: SharedState | None = None  # looked through once, and only if need be

    def obstacle(self, env: Any, factory: Any = None) -> str | None:
        """Why `num_workers="auto"` does not pack it, as the end of a sentence; None if it does."""
        if not is_known(env):
            return "it is not known to share a process safely"
        if env.metadata.get("envherd_pack") or is_stock(env):
            return None
        if shared := _class_containers(type(base_env(env))):
            return f"its wrappers can reach {shared[0]}, which can change"
        reached = SharedState().add_env(env)
        from_factory = SharedState().add_factory(factory)
        if reached.changeable:
            return f"its wrappers can reach {next(iter(reached.changeable.values())).name}, which can change"
        if reached.unseen:
            return f"its wrappers use {reached.unseen[0]}, which may keep state for the whole process"
        if assigned := reached.assigned + from_factory.assigned:
            return f"its wrappers or its factory assign {assigned[0]}"
        if not reached.is_complete:
            return "its wrappers hold too many objects to look through"
        if reached.own:
            self._modules = self._modules or SharedState().add_users_modules()
            for key in reached.own:
                if found := from_factory.changeable.get(key) or self._modules.changeable.get(key):
                    return f"its wrappers hold {found.name}, which can change"
        return None


def is_packable(env: Any, factory: Any = None) -> bool:
    """Whether `num_workers="auto"` packs it."""
    return Judge().obstacle(env, factory) is None
