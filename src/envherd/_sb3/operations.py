"""What `envherd.sb3` does to envs. It stands apart so that workers need not import SB3, and with it torch."""

from __future__ import annotations

import sys
from typing import Any

import gymnasium

from envherd._env.kinds import require_gymnasium
from envherd._runtime.diagnostics.failure import WrongEnvError
from envherd._vector import flavours
from envherd._vector.buffers.rewards import AgentRewards
from envherd._vector.worker.layers import Adapter, layers


def adapt(env: Any) -> Any:
    """Like SB3's own classes, take envs of the old Gym too."""
    if "gym" in sys.modules and isinstance(env, getattr(sys.modules["gym"], "Env", ())):
        from stable_baselines3.common.vec_env.patch_gym import _patch_env

        return _patch_env(env)
    # Only a bare one, for a wrapper may turn the agents' rewards into a number.
    if isinstance(env, Adapter) and isinstance(getattr(env, "reward_space", None), AgentRewards):
        raise WrongEnvError(
            "envherd.sb3.VecEnv cannot take a Simultaneous, for SB3 needs one reward for each row. Use "
            "envherd.sb3.AgentVecEnv, with a factory that returns the parallel env itself."
        )
    return require_gymnasium(env)


def is_wrapped(env: gymnasium.Env[Any, Any], wrapper: type) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, wrapper):
            return True
        env = env.env
    return False


def assign(env: gymnasium.Env[Any, Any], name: str, value: Any) -> bool:
    """On the outermost wrapper, as SB3 does. Returns whether that hides an attribute of a layer inside."""
    outermost, *inner = layers(env)
    hides = not _owns(outermost, name) and any(_owns(layer, name) for layer in inner)
    setattr(env, name, value)
    return hides and _owns(outermost, name)  # a wrapper's `__setattr__` may pass the value on


def _owns(layer: Any, name: str) -> bool:
    """Unlike `hasattr`, it runs no property, and follows no `__getattr__` into the layers inside."""
    if hasattr(type(layer), name):
        return True
    try:
        object.__getattribute__(layer, name)
    except AttributeError:
        return False
    return True


SB3 = flavours.Flavour("sb3", adapt, {"set_attr": assign, "configure": flavours.configure}, flavours.configure)
