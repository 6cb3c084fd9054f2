"""What `envherd.sb3` does to envs. It stands apart so that workers need not import SB3, and with it torch."""

from __future__ import annotations

import sys
from typing import Any

import gymnasium

from envherd._vector import flavours
from envherd._vector.worker.building import require_gymnasium


def adapt(env: Any) -> Any:
    """Like SB3's own classes, take envs of the old Gym too."""
    if "gym" in sys.modules and isinstance(env, getattr(sys.modules["gym"], "Env", ())):
        from stable_baselines3.common.vec_env.patch_gym import _patch_env

        return _patch_env(env)
    return require_gymnasium(env)


def get(env: gymnasium.Env[Any, Any], name: str) -> Any:
    return env.get_wrapper_attr(name)


def has(env: gymnasium.Env[Any, Any], name: str) -> bool:
    return env.has_wrapper_attr(name)


def is_wrapped(env: gymnasium.Env[Any, Any], wrapper: type) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, wrapper):
            return True
        env = env.env
    return False


SB3 = flavours.Flavour("sb3", adapt, {"set_attr": setattr, "configure": flavours.configure}, flavours.configure)
