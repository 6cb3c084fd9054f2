"""Takes a space apart into its leaves, and checks observations against them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate


def _batches_like(space: spaces.Space[Any], kind: type) -> bool:
    """A subclass for which the user registered their own `concatenate` is a custom space."""
    return concatenate.dispatch(type(space)) is concatenate.dispatch(kind)


def is_array(space: spaces.Space[Any]) -> bool:
    """Whether every value of the space is an array of one shape and dtype."""
    return _batches_like(space, spaces.Box)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A part of a space that is no Dict or Tuple, and the keys that lead to it."""

    path: tuple[Any, ...]
    space: spaces.Space[Any]

    def pick(self, observation: Any, env: int) -> Any:
        """This leaf's part of an observation."""
        for depth, key in enumerate(self.path):
            try:
                observation = observation[key]
            except (KeyError, IndexError, TypeError):
                came = f"the keys {list(observation)}" if isinstance(observation, dict) else _sketch(observation)
                raise ValueError(
                    f"env {env} returned an observation{_subscripts(self.path[:depth])} that lacks {key!r}: "
                    f"its observation_space has that key, but it came with {came}"
                ) from None
        return observation

    def fit(self, value: Any, env: int) -> Any:
        """`value` as an array of this leaf's shape and dtype. Floats may be rounded; nothing else may change."""
        shape = self.space.shape
        dtype = self.space.dtype
        assert dtype is not None

        def refuse(problem: str) -> ValueError:
            return ValueError(
                f"env {env} returned an observation{_subscripts(self.path)} {problem}: its observation_space "
                f"expects shape {shape} and dtype {dtype}, but got {_sketch(value)}. Correct one or the other."
            )

        try:
            array = np.asarray(value)
        except ValueError:
            raise refuse("that is no array") from None
        if array.shape != shape:
            raise refuse("of the wrong shape") from None
        if array.dtype.kind not in "biuf":
            raise refuse("that is not made of real numbers") from None
        if array.dtype == dtype or (dtype.kind == "f" and np.can_cast(array.dtype, dtype)):
            return array
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        lost = np.isinf(cast) != np.isinf(array) if dtype.kind == "f" else cast != array
        if lost.any():
            raise refuse(f"whose cast would turn {array[lost].flat[0]} into {cast[lost].flat[0]}") from None
        return cast


def _subscripts(path: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _sketch(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"shape {value.shape} and dtype {value.dtype}"
    return f"the {type(value).__name__} {repr(value)[:80]}"


def _children(space: spaces.Space[Any]) -> dict[Any, spaces.Space[Any]] | None:
    if isinstance(space, spaces.Dict) and _batches_like(space, spaces.Dict):
        return dict(space.spaces)
    if isinstance(space, spaces.Tuple) and _batches_like(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return None


def leaves(space: spaces.Space[Any], path: tuple[Any, ...] = ()) -> list[Leaf]:
    """The leaves of a space, in order."""
    children = _children(space)
    if children is None:
        return [Leaf(path, space)]
    return [leaf for key, child in children.items() for leaf in leaves(child, (*path, key))]


def nest(space: spaces.Space[Any], values: Iterator[Any]) -> Any:
    """Put one value for each leaf together in the shape of the space."""
    children = _children(space)
    if children is None:
        return next(values)
    nested = {key: nest(child, values) for key, child in children.items()}
    return nested if isinstance(space, spaces.Dict) else tuple(nested.values())
