"""Says what is wrong with a policy's action."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import InvalidAction

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# How envs refuse an action. Any other exception is the env's own trouble, whatever the action.
REFUSALS = (AssertionError, AttributeError, LookupError, TypeError, ValueError, InvalidAction)


def fault(action: Any, space: object, refused: bool) -> str | None:
    """Why `action` does not belong to `space`, if it does not.

    Many envs clip a Box, or take a number for an array of one. Those count only if the env has `refused` it.
    """
    if isinstance(space, spaces.Dict):
        if not isinstance(action, Mapping) or set(action) != set(space.spaces):
            return f"it must be a dict with the keys {list(space.spaces)}"
        faults = ((key, fault(action[key], part, refused)) for key, part in space.spaces.items())
        return next((f"at {key!r}, {found}" for key, found in faults if found), None)
    if isinstance(space, spaces.Tuple):
        if (
            not isinstance(action, tuple | list | np.ndarray)
            or np.iterable(action) is False
            or len(action) != len(space)
        ):
            return f"it must be a tuple of {len(space)}"
        places = enumerate(fault(each, part, refused) for each, part in zip(action, space.spaces, strict=True))
        return next((f"at {place}, {found}" for place, found in places if found), None)
    if not isinstance(space, _ARRAYS):
        return None
    if action is None:
        return "it is None. Does the policy lack a `return`?"
    try:
        array = np.asarray(action)
    except Exception as error:  # a tensor on a GPU, say, which the env may well take
        return f"it is not an array of numbers ({error})" if refused else None
    shape = space.shape or ()
    if array.dtype.kind not in "biuf":
        return "it is not made of numbers"
    if array.shape != shape and (refused or array.size != np.prod(shape)):
        return f"its shape is {array.shape}, not {shape}"
    if array.dtype.kind == "f" and np.isnan(array).any():
        return "it holds NaN"
    if isinstance(space, spaces.Box):
        return None
    if array.dtype.kind == "f" and (array % 1 != 0).any():
        return "it must be made of integers"
    if not space.contains(array.astype(space.dtype).reshape(shape)) or (array != array.astype(space.dtype)).any():
        return "it is out of range"
    return "it must be made of integers" if refused and array.dtype.kind in "fb" else None


def complaint(action: Any, space: object, refused: bool = False) -> str | None:
    """`fault`, worded to follow "the policy of candidate 3"."""
    found = fault(action, space, refused)
    if found is None:
        return None
    shown = np.array2string(action, threshold=12) if isinstance(action, np.ndarray) else reprlib.repr(action)
    return f"gave the action {shown}, which does not fit the action space {space}: {found}"


def same_form(one: Any, other: Any) -> bool:
    """Whether two actions have the same types and shapes, so that an env which took one takes the other."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return list(one) == list(other) and all(same_form(one[key], other[key]) for key in one)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(same_form, one, other))
    return all(getattr(one, name, None) == getattr(other, name, None) for name in ("__class__", "shape", "dtype"))


def has_nan(value: Any) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return any(map(has_nan, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, float | np.floating | np.ndarray) and bool(np.any(value != value))
