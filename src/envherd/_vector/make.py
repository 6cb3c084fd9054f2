"""`envherd.make_vec`."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envherd._runtime.options import MAX_ENVS, VectorArgs, check_count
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
        **kwargs: the arguments of `VectorEnv`. Any other goes to the env, as in `gymnasium.make_vec`.
    """
    if isinstance(env, gymnasium.Env) or not (isinstance(env, str | EnvSpec) or callable(env)):
        raise TypeError(f"env must be a Gymnasium id, an EnvSpec or a function that makes an env, got {env!r}")
    if isinstance(env, EnvSpec) and "vectorization_mode" in env.kwargs:  # it is a vector env's spec
        own = {name: value for name, value in env.kwargs.items() if name != "vectorization_mode"}
        num_envs = own.pop("num_envs", num_envs)
        wrappers = own.pop("wrappers", wrappers)
        kwargs.setdefault("vector_kwargs", own.pop("vector_kwargs", None))
        env = dataclasses.replace(env, kwargs=own)
    if callable(wrappers) or not all(map(callable, wrappers := list(wrappers or ()))):
        raise TypeError(f"wrappers must be a list of functions that each take an env and return one, got {wrappers!r}")
    if kwargs.pop("vectorization_mode", "async") not in ("async", gymnasium.VectorizeMode.ASYNC):
        raise ValueError("vectorization_mode must be 'async' here. For envs in your own process, pass num_workers=0.")
    vector_kwargs = dict(kwargs.pop("vector_kwargs", None) or {})
    ours = {*VectorArgs.__annotations__, *inspect.signature(VectorEnv).parameters} - {"options", "env_fns"}
    theirs = {**{name: value for name, value in kwargs.items() if name not in ours}, **(env_kwargs or {})}
    arguments = {**vector_kwargs, **{name: value for name, value in kwargs.items() if name in ours}}
    factory = functools.partial(_make, env, wrappers or (), theirs)
    try:
        envs = VectorEnv([factory] * check_count("num_envs", num_envs, most=MAX_ENVS), **arguments)
    except TypeError as error:
        for name in theirs.keys() & kwargs.keys():
            for close in difflib.get_close_matches(name, ours, n=1, cutoff=0.75):
                error.args = (f"{error}\n{name!r} was passed to the env. Did you mean {close!r}?",)
        raise
    if not callable(env):
        envs.spec = _vector_spec(env, theirs, num_envs=num_envs, vector_kwargs=vector_kwargs, wrappers=wrappers)
    return envs


def _vector_spec(env: str | EnvSpec, env_kwargs: dict[str, Any], num_envs: int, **others: Any) -> EnvSpec | None:
    """The env's spec, with the arguments that `gymnasium.make_vec` needs to make such a vector env again."""
    spec = env if isinstance(env, EnvSpec) else gymnasium.registry.get(env.rpartition(":")[2])
    if spec is None:
        return None
    kwargs = {
        **spec.kwargs,
        **env_kwargs,
        **({"num_envs": num_envs} if num_envs != 1 else {}),
        "vectorization_mode": "async",
    }
    return dataclasses.replace(spec, kwargs={**kwargs, **{name: value for name, value in others.items() if value}})
