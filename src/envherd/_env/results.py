"""Checks what an env's `reset` and `step` have returned. `env` names it for the error, as in "env 3".

A hot loop first unpacks a step's result as it is, and comes here only if that fails.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envherd._runtime.serialization.arrays import as_numpy

THE_ENV = "the env"


def checked_reset(result: Any, env: str = THE_ENV) -> tuple[Any, Any]:
    """The observation and the info."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{env}'s reset must return (observation, info), got {result!r:.200}")
    return result[0], result[1]


def checked_step(result: Any, env: str = THE_ENV) -> tuple[Any, Any, Any, Any, Any]:
    """The five values, with the two flags as plain scalars. What a reward may be depends on the front end."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        got = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.200}"
        if got == "4 values":
            got += (
                ". That is the old `gym`'s form. In place of `done`, return whether the task has ended, and then "
                "whether a time limit has cut it short."
            )
        raise TypeError(
            f"{env}'s step must return (observation, reward, terminated, truncated, info), got {got}"
        ) from None
    observation, reward, terminated, truncated, info = result
    terminated = checked_number(terminated, f"{env}'s terminated")
    truncated = checked_number(truncated, f"{env}'s truncated")
    return observation, reward, terminated, truncated, info


def wrong_info(info: Any, env: str = THE_ENV) -> TypeError:
    """For a front end that reads infos, if one is no dict."""
    return TypeError(f"{env}'s info must be a dict, got {info!r:.200}")


def checked_number(value: Any, name: str, hint: str = "") -> Any:
    """A real number of any library, perhaps in an array of one, as Python's."""
    try:
        array = np.asarray(as_numpy(value))
    except ValueError:  # a ragged list
        pass
    else:
        if array.size == 1 and array.dtype.kind in "biuf":
            return array.item()
    raise TypeError(f"{name} must be one number, got {value!r:.200}{hint}") from None
