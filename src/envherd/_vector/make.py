"""`envherd.make_vec`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envherd._runtime.options import check_count
from envherd._vector.gym_env import VectorEnv

Env = gymnasium.Env[Any, Any]


def _make(
    env: str | EnvSpec | Callable[..., Env], wrappers: Sequence[Callable[[Env], Env]], kwargs: dict[str, Any]
) -> Env:
    made = env(**kwargs) if callable(env) else gymnasium.make(env, **kwargs)
    for wrapper in wrappers:
        made = wrapper(made)
    return made


def make_vec(
    env: str | EnvSpec | Callable[..., Env],
    num_envs: int = 1,
    wrappers: Sequence[Callable[[Env], Env]] | None = (),
    env_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> VectorEnv:
    """Make a `VectorEnv` of `num_envs` copies of one env.

    Args:
        env: a Gymnasium id, an `EnvSpec`, or a function that makes an env.
        num_envs: how many.
        wrappers: applied to each env, innermost first.
        env_kwargs: passed to `gymnasium.make`, or to the function.
        **kwargs: passed to `VectorEnv`.
    """
    if isinstance(env, gymnasium.Env) or not (isinstance(env, str | EnvSpec) or callable(env)):
        raise TypeError(f"env must be a Gymnasium id, an EnvSpec or a function that makes an env, got {env!r}")
    if callable(wrappers) or not all(map(callable, wrappers := list(wrappers or ()))):
        raise TypeError(f"wrappers must be a list of functions that each take an env and return one, got {wrappers!r}")
    factory = functools.partial(_make, env, wrappers or (), dict(env_kwargs or {}))
    envs = VectorEnv([factory] * check_count("num_envs", num_envs), **kwargs)
    envs.spec = env if isinstance(env, EnvSpec) else gymnasium.registry.get(env) if isinstance(env, str) else None
    return envs
