"""Takes what a factory has returned, or says what it is and what to do with it.

Other libraries' classes are known by their package and name, so that none of them has to be imported.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import gymnasium

from envherd._runtime.diagnostics.failure import WrongEnvError

_GYMNASIUM_WANTED = "an env factory must return a gymnasium.Env"


class _Kind(NamedTuple):
    """`bases` are classes, as "package.Name". An env is of this kind if it has any of them."""

    bases: tuple[str, ...]
    name: str
    advice: str


_GYMNASIUM = _Kind(("gymnasium.Env",), "a Gymnasium env", "Run it with envherd.VectorEnv.")
_TURN_BASED = _Kind(
    ("pettingzoo.AECEnv",),
    "a turn-based PettingZoo env",
    "Return `envherd.pettingzoo.TurnBased(game)` from the factory. That is a Gymnasium env, which VectorEnv, "
    "Collector, Evaluator and evaluate_policy take.",
)
# The first that fits counts: the old `gym.vector.VectorEnv` is a `gym.Env` too.
_KINDS = (
    _GYMNASIUM,
    _Kind(
        (
            "gymnasium.VectorEnv",
            "gym.VectorEnv",
            "stable_baselines3.VecEnv",
            "tianshou.BaseVectorEnv",
            "envherd.EngineFrontEnd",
        ),
        "a vector env",
        "Return one env, as `gymnasium.make` does. envherd calls the factory for each env that it needs.",
    ),
    _Kind(
        ("gym.Env",),
        "an env of the old `gym` package",
        "Install shimmy, and return `shimmy.GymV21CompatibilityV0(env=env)` if its step gives four values, "
        "or `shimmy.GymV26CompatibilityV0(env=env)` if it gives five. Or leave it in a Python of its own, "
        'and return `envherd.ExternalEnv("module:Name-v0", python="path/to/its/venv")`.',
    ),
    _TURN_BASED,
    _Kind(
        ("pettingzoo.ParallelEnv",),
        "a parallel PettingZoo env",
        "Return `envherd.pettingzoo.Simultaneous(env)` from the factory. That is a Gymnasium env, which VectorEnv, "
        "Collector, Evaluator and evaluate_policy take. Or keep the factory, and use envherd.sb3.AgentVecEnv for one "
        "SB3 policy that all agents share, or envherd.pettingzoo.ParallelVectorEnv for PettingZoo's own interface.",
    ),
    _Kind(
        ("dm_env.Environment",),
        "a dm_env",
        "Wrap it as a Gymnasium env. For dm_control's, install shimmy, and return "
        "`shimmy.DmControlCompatibilityV0(env)`.",
    ),
)


def _kind_of(env: object) -> _Kind | None:
    bases = {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in type(env).__mro__}
    return next((kind for kind in _KINDS if bases.intersection(kind.bases)), None)


def refusal(wanted: str, env: Any) -> WrongEnvError:
    """The error for an `env` that a front end cannot take. `wanted` begins it: "TurnBased takes a ..."."""
    shown = f"{env!r:.200}"
    if env is None:
        got = "None. Does the factory lack a `return`?"
    elif (kind := _kind_of(env)) is not None:
        got = f"{kind.name}, {shown}. {kind.advice}"
        if kind is _TURN_BASED and getattr(env, "metadata", {}).get("is_parallelizable"):
            got += (
                " Its agents can also act at once: for that, call `parallel_env()` in place of `env()`, and use "
                "envherd.pettingzoo.Simultaneous, envherd.sb3.AgentVecEnv or envherd.pettingzoo.ParallelVectorEnv."
            )
    elif callable(env) and not wanted.startswith("an env factory"):
        got = f"a factory, {shown}. Call it first, and pass the env that it returns."
    elif callable(env):
        got = (
            f"another factory, {shown}. Call it first, or pass it itself as the factory: "
            "`make_env(i)`, not `lambda: make_env(i)`."
        )
    else:
        got = f"{shown}. Derive its class from that one, or wrap it in a class that is."
    return WrongEnvError(f"{wanted}, got {got}")


def require_gymnasium(env: Any) -> Any:
    if not isinstance(env, gymnasium.Env):
        raise refusal(_GYMNASIUM_WANTED, env)
    return env


def is_env(layer: Any) -> bool:
    return callable(getattr(layer, "reset", None)) and callable(getattr(layer, "step", None))


def require_gymnasium_api(env: Any) -> Any:
    """Also takes a plain object with `reset` and `step`, for a front end that needs no spaces."""
    if inspect.isclass(env) or not is_env(env) or _kind_of(env) not in (None, _GYMNASIUM):
        raise refusal(_GYMNASIUM_WANTED, env)
    return env


def require_instance(env: Any) -> Any:
    """For a front end that only passes calls on, and so takes an env of any kind."""
    if env is None or inspect.isclass(env) or inspect.isroutine(env) or isinstance(env, functools.partial):
        raise refusal("an env factory must return an env", env)
    return env


def check_spaces(env: Any) -> None:
    for name in ("observation_space", "action_space"):
        if not isinstance(space := getattr(env, name, None), gymnasium.Space):
            is_old = type(space).__module__.startswith("gym.")
            hint = ". That is a space of the old `gym` package: take it from `gymnasium.spaces`." if is_old else ""
            raise WrongEnvError(f"{env}.{name} must be a Gymnasium space, got {space!r}{hint}")
