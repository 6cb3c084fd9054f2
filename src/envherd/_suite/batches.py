"""What `act` is given, and how what it returns becomes each slot's actions."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import NDArray

from envherd._runtime.serialization.arrays import with_numpy

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclasses.dataclass(frozen=True, eq=False)
class Episodes:
    """The second argument of `act`: which episode each row of the observations belongs to.

    Attributes:
        task: the name of the task that all rows belong to.
        seeds: each episode's seed.
        steps: how many steps each has taken. At 0, clear whatever the policy remembers for that slot.
        slots: the slot of each, from 0 to `num_envs - 1`. An episode keeps its slot until it ends or is lost.
        infos: the info that came with each observation.
    """

    task: str
    seeds: NDArray[np.int64]
    steps: NDArray[np.int64]
    slots: NDArray[np.int64]
    infos: list[dict[str, Any]]

    def __len__(self) -> int:
        return len(self.seeds)


def stack(observations: Sequence[Any], space: spaces.Space[Any], task: str) -> Any:
    """A new batch, as a Gymnasium vector env would make it."""
    try:
        empty: Any = create_empty_array(space, len(observations))
        return concatenate(space, observations, empty)
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(
            f"an observation of task {task!r} does not fit its observation space {space}: {error}"
        ) from error


class _Misfit(Exception):
    """Actions that do not fit their space. Its text is worded to follow "act returned"."""


def split(actions: Any, space: spaces.Space[Any], rows: int, chunk: int | None, task: str) -> list[list[Any]]:
    """For each row, the actions that it is to play."""
    try:
        return _split(actions, space, (rows,) if chunk is None else (rows, chunk))
    except _Misfit as misfit:
        asked = "one action" if chunk is None else f"chunk={chunk} actions"
        raise ValueError(
            f"act returned {misfit}. It was given {rows} {'row' if rows == 1 else 'rows'} of task {task!r}, and must "
            f"return {asked} for each, from the action space {space}."
        ) from None


def are_sound(rows: list[list[Any]], space: spaces.Space[Any]) -> bool:
    """True if one look at the whole batch shows that each value fits. Otherwise the workers look at each action."""
    if isinstance(space, spaces.Box):
        return not np.isnan(rows).any()
    if isinstance(space, spaces.Discrete):
        values = np.array(rows)
        return bool(values.dtype.kind in "iu" and space.start <= values.min() and values.max() < space.start + space.n)
    return False


def _split(batch: Any, space: spaces.Space[Any], leading: tuple[int, ...], where: str = "") -> list[list[Any]]:
    if batch is None:
        raise _Misfit(f"None{where}, as a function without a `return` does")
    if isinstance(space, spaces.Dict):
        if not isinstance(batch, Mapping) or set(batch) != set(space.spaces):
            raise _Misfit(f"{reprlib.repr(batch)}{where}, not a dict with a batch for each of {list(space.spaces)}")
        parts = [_split(batch[key], part, leading, f"{where} at {key!r}") for key, part in space.spaces.items()]
        return [[dict(zip(space.spaces, action, strict=True)) for action in row] for row in _joined(parts)]
    if isinstance(space, spaces.Tuple):
        if not isinstance(batch, tuple) or len(batch) != len(space):
            raise _Misfit(f"{reprlib.repr(batch)}{where}, not a tuple of {len(space)} batches")
        parts = [_split(batch[place], part, leading, f"{where} at {place}") for place, part in enumerate(space)]
        return _joined(parts)
    if isinstance(space, _ARRAYS):
        batch = _as_array(batch, where)
        expected = (*leading, *(space.shape or ()))
        if batch.shape != expected:
            raise _Misfit(f"actions of shape {batch.shape}{where}, not {expected}")
    rows = _listed(batch, leading[0], where)
    return [[row] if len(leading) == 1 else _listed(row, leading[1], where) for row in rows]


def _joined(parts: list[list[list[Any]]]) -> list[list[tuple[Any, ...]]]:
    """From the actions of each part of a space, by row, to the parts of each action, by row."""
    return [list(zip(*row, strict=True)) for row in zip(*parts, strict=True)]


def _listed(batch: Any, count: int, where: str) -> list[Any]:
    if isinstance(batch, str | Mapping) or not np.iterable(batch) or len(listed := list(batch)) != count:
        raise _Misfit(f"{reprlib.repr(batch)}{where}, not a sequence of {count}")
    return listed


def _as_array(batch: Any, where: str) -> NDArray[Any]:
    """The dtype stays the policy's, as it would in a plain loop, unless NumPy has none like it."""
    try:
        array = np.asarray(with_numpy(batch)).copy()  # JAX's are read-only, and an env may clip in place
    except (ValueError, TypeError) as error:
        raise _Misfit(f"{reprlib.repr(batch)}{where}, which is no array ({error})") from None
    if array.dtype.kind not in "biuf":
        raise _Misfit(f"{reprlib.repr(batch)}{where}, which is not made of numbers")
    return array
