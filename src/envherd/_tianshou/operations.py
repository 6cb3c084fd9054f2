"""What `envherd.tianshou` does to envs. It stands apart so that workers need not import Tianshou, and with it torch."""

from __future__ import annotations

import sys
from typing import Any

import gymnasium
import numpy as np

from envherd._env.kinds import require_gymnasium
from envherd._vector import flavours


class _AnyValue(gymnasium.Space[Any]):
    """Its values travel as pickles."""

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AnyValue)


class Game(gymnasium.Env[Any, Any]):
    """Presents Tianshou's `PettingZooEnv` as a Gymnasium env.

    That class has the spaces of one agent, but it observes dicts of "agent_id", "obs" and "mask", and its reward is a
    list with an entry for each agent.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = _AnyValue()
        self.action_space = env.action_space
        self.reward_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(env.agents),), np.float64)
        self.render_mode = getattr(env.env, "render_mode", None)

    @property
    def unwrapped(self) -> Any:
        return self.env.env.unwrapped

    def reset(self, **arguments: Any) -> Any:
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def close(self) -> None:
        self.env.close()


def adapt(env: Any) -> Any:
    module = sys.modules.get("tianshou.env.pettingzoo_env")
    return Game(env) if isinstance(env, getattr(module, "PettingZooEnv", ())) else require_gymnasium(env)


def get(env: Any, name: str) -> Any:
    if isinstance(env, Game):
        return getattr(env.env, name, None)
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def assign(env: Any, name: str, value: Any) -> None:
    setattr(env.env if isinstance(env, Game) else env.unwrapped, name, value)


def call(env: Any, name: str, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    if not isinstance(env, Game):
        return flavours.configure(env, name, arguments)
    holder = next((each for each in (env.env, env.env.env) if hasattr(each, name)), env.unwrapped)
    return getattr(holder, name)(*arguments[0], **arguments[1])


def seed_action_space(env: Any, seed: int | None) -> bool:
    """Returns whether the env has a `seed` method. One that has none is to be seeded by a reset."""
    env.action_space.seed(seed)
    return hasattr(env.env if isinstance(env, Game) else env, "seed")


TIANSHOU = flavours.Flavour("tianshou", adapt, {"set_attr": assign, "configure": call}, call)
