"""Builds envs in a worker, and judges whether they may share it."""

from __future__ import annotations

from typing import Any

import gymnasium

from envherd._runtime.serialization import pickling
from envherd._vector.buffers.layout import Adapt, Description

# Packages whose envs keep all their state in the instance.
_PACKABLE = ("gymnasium.envs.", "ale_py.", "minigrid.")


def is_packable(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether the env is known to share a process safely."""
    declared = env.metadata.get("envherd_pack")
    if declared is not None:
        return bool(declared)
    # A process has only one pygame window.
    return type(env.unwrapped).__module__.startswith(_PACKABLE) and env.render_mode != "human"


def require_gymnasium(env: Any) -> Any:
    """The default `Adapt`."""
    if not isinstance(env, gymnasium.Env):
        hint = " Does the factory lack a `return`?" if env is None else ""
        if callable(env):
            hint = " It returned another factory: pass `make_env(i)`, not `lambda: make_env(i)`."
        raise TypeError(f"an env factory must return a gymnasium.Env, got {env!r}.{hint}")
    return env


def check_spaces(env: Any) -> None:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise TypeError(f"{env}.{name} must be a Gymnasium space, got {getattr(env, name, None)!r}")


def same_env_error(first: int, second: int) -> ValueError:
    return ValueError(
        f"env_fns[{first}] and env_fns[{second}] returned the same env object. Each factory must make a new "
        "one: write `lambda: gym.make(...)`, not `lambda: env`."
    )


def build(factory: bytes, adapt: Adapt) -> tuple[Any, Description]:
    """Call a pickled factory."""
    make, captured = pickling.loads(factory)
    env = adapt(make())
    check_spaces(env)
    identity = next((original for original, copy in captured if copy is env.unwrapped), None)
    spaces = env.observation_space, env.action_space
    return env, Description(*spaces, dict(env.metadata), env.render_mode, is_packable(env), identity)
