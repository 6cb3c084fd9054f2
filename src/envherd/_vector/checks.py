"""Checks on what users pass to a vector env, made before anything is sent so that the envs stay in step."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space, iterate

from envherd._runtime.options import check_count, has_entries
from envherd._runtime.serialization.arrays import as_numpy
from envherd._vector.buffers.layout import EnvDescription
from envherd._vector.buffers.leaves import is_array, leaves

Space = spaces.Space[Any]


class NotABatch(TypeError, ValueError):
    """Actions that cannot be iterated. Gymnasium raises a TypeError for them, and earlier releases a ValueError."""


def autoreset_mode(given: Any) -> AutoresetMode:
    try:
        return AutoresetMode(given)
    except ValueError:
        modes = [mode.value for mode in AutoresetMode]
        raise ValueError(f"autoreset_mode must be an AutoresetMode or one of {modes}, got {given!r}") from None


def seeds(seed: Any, num_envs: int) -> list[int | None]:
    """One seed an env, from None, an integer or a sequence."""
    if seed is None:
        return [None] * num_envs
    given = [int(seed) + env for env in range(num_envs)] if isinstance(seed, numbers.Integral) else as_numpy(seed)
    if not isinstance(given, Sequence | np.ndarray) or not has_entries(given):
        raise TypeError(f"seed must be an integer, a list of them or None, got {seed!r}")
    if len(given) != num_envs:
        raise ValueError(
            f"If seeds are passed as a list the length must match num_envs={num_envs} but got length={len(given)}."
        )
    if not all(each is None or (isinstance(each, numbers.Integral) and int(each) >= 0) for each in given):
        raise ValueError(f"each seed must be a non-negative integer or None, got {seed!r}")
    return [None if each is None else int(each) for each in given]


def resets(seed: Any, options: dict[str, Any] | None, num_envs: int) -> tuple[Sequence[int], list[dict[str, Any]]]:
    """The envs that a Gymnasium-style `reset` chooses, and the keyword arguments for each."""
    each = seeds(seed, num_envs)
    envs: Sequence[int] = range(num_envs)
    if options is not None and "reset_mask" in options:
        options = dict(options)
        envs = _masked_envs(as_numpy(options.pop("reset_mask")), num_envs)
    return envs, [{"seed": each[env], "options": options} for env in envs]


def _masked_envs(mask: Any, num_envs: int) -> list[int]:
    name = "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (num_envs,):
        raise ValueError(f"{name} must have shape `({num_envs},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}")
    return [int(env) for env in np.flatnonzero(mask)]


def env_ids(given: Any, num_envs: int) -> Sequence[int]:
    """Distinct env indices; all of them for None."""
    if given is None:
        return range(num_envs)
    array = np.asarray(as_numpy(given))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"env_ids must be a sequence of integers, got {given!r}")
    envs: list[int] = array.tolist()
    if envs and not (min(envs) >= 0 and max(envs) < num_envs and len(set(envs)) == len(envs)):
        raise ValueError(f"env_ids must be distinct and from 0 to {num_envs - 1}, got {envs}")
    return envs


def check_unsent(envs: Sequence[int], out: Set[int]) -> None:
    """`out` are the envs that have been sent an action, and not yet received."""
    if again := [env for env in envs if env in out]:
        raise ValueError(f"envs {sorted(again)} were already sent an action: `recv` them, or `reset`, first")


def check_min_envs(min_envs: Any, out: int, name: str = "min_envs") -> None:
    if check_count(name, min_envs) > out:
        raise ValueError(
            f"{name} is {min_envs}, but only {out} envs have been sent an action, so `recv` would wait for ever"
        )


def check_callable_name(name: str) -> None:
    if name in ("reset", "step", "close"):
        raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")


def attribute_values(values: Any, num_envs: int) -> Sequence[Any]:
    """One value an env, from a list or tuple of them, or from one for all."""
    if not isinstance(values, list | tuple):
        return [values] * num_envs
    if len(values) != num_envs:
        raise ValueError(
            "Values must be a list or tuple with length equal to the number of environments. "
            f"Got `{len(values)}` values for {num_envs} environments."
        )
    return values


def one_for_each(what: str, values: Any, count: int) -> list[Any]:
    """One value for each of `count` envs, from a sequence or an array of them."""
    values = as_numpy(values)
    if not has_entries(values) or not (isinstance(values, Sequence) or hasattr(values, "ndim")):
        raise TypeError(f"{what} needs a list with a value for each of {count} envs, got {repr(values)[:200]}")
    if len(values) != count:
        raise ValueError(f"{what} needs one value for each of {count} envs, got a list of length {len(values)}")
    return list(values)


def reset_options(options: Any, num_envs: int) -> list[Any]:
    """A dict or None for each env, from a list of them, or from one for all."""
    for_all = options is None or isinstance(options, Mapping)
    each = [options] * num_envs if for_all else one_for_each("set_reset_options", options, num_envs)
    for env, given in enumerate(each):
        if not (given is None or isinstance(given, Mapping)):
            raise TypeError(f"the reset options of env {env} must be a dict or None, got {repr(given)[:200]}")
    return each


def split_actions(batched: Space | None, actions: Any, count: int) -> list[Any]:
    """One action an env. Without a `batched` space the batch is a sequence."""
    # A dict can be iterated, but that gives its keys.
    if isinstance(actions, Mapping) and (batched is None or is_array(batched) or isinstance(batched, spaces.Tuple)):
        raise NotABatch(
            f"actions must be a batch with one action for each of {count} envs, in their order, "
            f"got the dict {repr(actions)[:200]}. Pass an array or a list."
        )
    try:
        each = list(actions if batched is None else iterate(batched, actions))
    except (TypeError, KeyError, IndexError, ValueError) as error:
        raise (NotABatch if isinstance(error, TypeError) else ValueError)(
            f"actions must be a batch with one action for each of {count} envs, "
            f"got {repr(actions)[:200]} ({type(error).__name__}: {error})"
        ) from None
    if len(each) != count:
        raise ValueError(f"actions must be a batch with one action for each of {count} envs, got {len(each)}")
    return each


def check_max_concurrency(most: Any) -> None:
    """As in Gymnasium, a wrong type is a ValueError too."""
    if most is not None and not (isinstance(most, numbers.Integral) and int(most) >= 1):
        raise ValueError(f"`max_concurrency` must be a positive integer or None, got {most!r}")


def check_observation_mode(mode: Any) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, spaces.Space) for space in mode):
            raise TypeError(
                f"Expected both elements of observation_mode to be Spaces, got {type(mode[0])} and {type(mode[1])}"
            )
    elif not (isinstance(mode, str) and mode in ("same", "different")):
        raise ValueError(
            f"Invalid `observation_mode`: it must be 'same', 'different' or (batched, single), got {mode!r}"
        )


def _are_alike(space: Space, other: Space) -> bool:
    """In shape and dtype. Gymnasium's own check refuses a custom space, also inside a Dict."""
    try:
        return is_space_dtype_shape_equiv(space, other)
    except NotImplementedError:
        parts = {leaf.path: leaf.space for leaf in leaves(space)}
        others = {leaf.path: leaf.space for leaf in leaves(other)}
    if () in parts or () in others:  # there is nothing to take apart
        return type(space) is type(other) and (space.shape, space.dtype) == (other.shape, other.dtype)
    return parts.keys() == others.keys() and all(_are_alike(parts[path], others[path]) for path in parts)


def single_observation_space(descriptions: Sequence[EnvDescription], mode: Any) -> Space:
    """Raises RuntimeError if the envs' spaces do not agree."""
    each = [description.observation_space for description in descriptions]
    single: Space = mode[1] if isinstance(mode, tuple) else each[0]
    for env, space in enumerate(each):
        if mode == "same" and env and space != single:
            raise RuntimeError(
                f"With observation_mode='same', the sub-environments observation spaces are not equivalent: "
                f"env 0 has {single}, env {env} has {space}. If this is intentional, use "
                "`observation_mode='different'` instead."
            )
        if mode != "same" and not _are_alike(space, single):
            raise RuntimeError(
                f"The sub-environments' observation spaces do not share a common shape and dtype: "
                f"expected one like {single}, but env {env} has {space}."
            )
    return single


def batched_observation_space(descriptions: Sequence[EnvDescription], mode: Any) -> Space:
    each = [description.observation_space for description in descriptions]
    if mode == "same":
        return batch_space(each[0], len(each))
    return batch_differing_spaces(each) if mode == "different" else mode[0]


def reward_space(descriptions: Sequence[EnvDescription]) -> spaces.Box | None:
    """The first env's, if all declare one of that shape. Otherwise they must give numbers."""
    first = descriptions[0].reward_space
    shapes = {getattr(description.reward_space, "shape", None) for description in descriptions}
    return first if len(shapes) == 1 else None


def check_action_spaces(descriptions: Sequence[EnvDescription]) -> None:
    first = descriptions[0].action_space
    for env, description in enumerate(descriptions[1:], 1):
        if description.action_space != first:
            raise RuntimeError(
                f"Some environments have an action space different from `{first}`: env {env} has "
                f"{description.action_space}. To batch actions, all action spaces must be equal."
            )
