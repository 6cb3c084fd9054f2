"""Sums the rewards of an env that has a `reward_space`, as MO-Gymnasium's do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envherd._runtime.serialization.arrays import as_numpy


def reward_shape(env: Any) -> tuple[int, ...]:
    """The shape of the outermost `reward_space` among an env and its wrappers, or () if there is none."""
    try:
        space = env.get_wrapper_attr("reward_space") if hasattr(env, "get_wrapper_attr") else env.reward_space
    except AttributeError:
        return ()
    return tuple(getattr(space, "shape", None) or ())


class VectorReturn:
    """One episode's sum. `total` stays None if the rewards are numbers after all, as under `LinearReward`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._expected: tuple[tuple[int, ...], ...] = (shape, ())
        self.total: NDArray[np.float64] | None = None

    def add(self, reward: Any) -> float:
        """Takes the place of `float(reward)`. For a vector that is 0, or NaN once the sum holds one."""
        array = np.array(as_numpy(reward), np.float64)
        if array.shape not in self._expected:
            raise ValueError(
                f"the env gave the reward {reward!r}, of shape {array.shape}. Its rewards must all have the shape of "
                f"its reward_space, {self._shape}, or all be numbers."
            )
        self._expected = (array.shape,)
        if not array.shape:
            return float(array)
        self.total = array if self.total is None else self.total + array
        return math.nan if np.isnan(self.total).any() else 0.0
