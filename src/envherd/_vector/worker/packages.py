"""The packages whose code envherd knows, and so does not look into."""

from __future__ import annotations

from types import BuiltinFunctionType, FunctionType
from typing import Any

from envherd._runtime.serialization.preload import home_of

# Modules whose envs keep all their state in the instance.
PACKABLE_ENVS = ("gymnasium.envs.", "ale_py.", "minigrid.", "pettingzoo.", "mpe2.")
# Packages whose envs and wrappers never draw from a global generator.
NEVER_DRAW = frozenset({"gymnasium", "ale_py", "envherd", "stable_baselines3"})
# Packages whose wrappers keep all their state in the instance.
WRAPPERS = NEVER_DRAW | {"minigrid", "pettingzoo", "mpe2", "supersuit", "sb3_contrib"}
# Packages through which one env cannot reach another, once each has its own global generators.
STATELESS = WRAPPERS | frozenset(
    """builtins math cmath numpy cv2 PIL collections _collections itertools functools _functools operator _operator copy
    typing types abc _abc dataclasses reprlib enum time json re warnings logging random _random heapq _heapq bisect
    _bisect statistics argparse pandas scipy torch networkx""".split()  # noqa: SIM905
)


def package_of(value: Any) -> str:
    """The top-level package that defines a function, a class, a module, or an object's class."""
    if type(value) is FunctionType:  # `functools.wraps` changes `__module__`, and so would hide a patch
        module = value.__globals__.get("__name__")
    elif type(value) is BuiltinFunctionType:
        module = value.__module__ or home_of(value.__self__)
    else:
        module = home_of(value)
    return str(module).partition(".")[0]
